"""Tasks from a file, validation during a run, and the best adapter."""

import json
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file

import ppo_multiturn as ppo
from envs import Tasks, UsageError
from envs.contract import FIRST_EVAL_SEED, FIRST_VALIDATION_SEED
from envs.run import settings
from tiny import TOY, make_args, read_lines


def drawn(tasks, first):
    return {tasks.choose(seed)["n"] for seed in range(first, first + 300)}


@pytest.mark.parametrize(
    ("splits", "parts"),
    [
        (["train", None, " Test", "eval", "dev"], [{0, 1}, {4}, {2, 3}]),
        (["train", "train", "test"], [{0, 1}, {0, 1}, {2}]),
    ],
)
def test_parts_of_a_task_file(tmp_path, splits, parts):
    rows = [{"n": n, "split": split} for n, split in enumerate(splits)] + [{"n": 2, "split": "train"}]
    (tmp_path / "tasks.jsonl").write_text("\r\n".join(map(json.dumps, rows)), encoding="utf-8-sig")
    tasks = Tasks(tmp_path / "tasks.jsonl")
    assert [drawn(tasks, first) for first in (0, FIRST_VALIDATION_SEED, FIRST_EVAL_SEED)] == parts


def test_a_fifth_is_kept_for_evaluation_and_an_unknown_split_is_refused(tmp_path):
    (file := tmp_path / "tasks.json").write_text(json.dumps([{"n": n} for n in range(20)]))
    training, evaluation = drawn(Tasks(file), 0), drawn(Tasks(file), FIRST_EVAL_SEED)
    assert (len(training), len(evaluation), len(training | evaluation)) == (16, 4, 20)
    file.write_text('{"n": 1}\n{"n": 2, "split": "tset"}\n')
    with pytest.raises(UsageError, match="line 2: the split 'tset'"):
        Tasks(file)


def test_the_best_adapter_is_chosen_by_validation_which_changes_no_training(model_dir, tmp_path):
    task = {"env_id": f"{TOY}:Contrary", "env_kwargs": '{"contrary": true}', "eval_episodes": 40, "ent_coef": 0}
    args = make_args(model_dir(), num_steps=4, total_timesteps=160, learning_rate=1e-3, **task)
    summary = ppo.main(replace(args, eval_every=2, run_dir=str(run := tmp_path / "run")))
    plain = ppo.main(replace(args, run_dir=str(tmp_path / "plain")))
    weights = [load_file(folder / "adapter/adapter_model.safetensors") for folder in (run, tmp_path / "plain")]
    torch.testing.assert_close(*weights, atol=0, rtol=0)
    assert summary["final_eval"] == plain["final_eval"] and not (tmp_path / "plain/best_adapter").exists()

    rows = [row for row in read_lines(run / "metrics.jsonl") if "validation/mean_return" in row]
    assert [row["global_step"] for row in rows] == [32, 64, 96, 128, 160]
    assert summary["best_step"] == max(rows[::-1], key=lambda row: row["validation/mean_return"])["global_step"] < 160
    assert summary["best_eval"]["mean_return"] < summary["final_eval"]["mean_return"]
    argv = (
        f"--init-adapter {run}/best_adapter --env-id {args.env_id} --total-timesteps 0 --eval-episodes 40 --num-envs 4"
    )
    again = ppo.main(settings.parse(ppo.Args, [*argv.split(), "--run-dir", str(tmp_path / "again")]))
    assert again["final_eval"] == summary["best_eval"]
