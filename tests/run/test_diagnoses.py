"""Each diagnosis, provoked by a real bad setting; healthy runs, which raise none; and the final verdict."""

import gzip
import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ppo_multiturn as ppo
from envs.episodes import Episode, Step, same_replies
from envs.run.diagnoses import diagnose, interval, verdict
from tiny import TOY, make_args, read_lines

# Real runs of the default task and of GuessNumber, to four digits.
HEALTHY = sorted(Path(__file__).with_name("healthy").glob("*.json.gz"))


def scripted(**kwargs):
    return {"env_id": f"{TOY}:Scripted", "env_kwargs": json.dumps(kwargs)}


BAD_SETTINGS = {  # diagnosis: (settings, iterations, a flag that it must name)
    "no reward": ({"env_id": f"{TOY}:Lottery"}, 4, "Random play needs about [2-6]\\d\\d turns.*--total-timesteps"),
    "equal returns": (scripted(rewards=[1]), 3, "returned 1.*envs check"),
    "few episodes": (scripted(rewards=[1] * 50) | {"history_turns": 0}, 10, "--num-steps"),
    "collapsed": ({"env_id": f"{TOY}:Habit", "ent_coef": 0}, 10, "--ent-coef"),
    "large steps": (
        {"learning_rate": 0.1, "update_epochs": 4, "clip_coef": 0.02},
        3,
        "--learning-rate",
    ),
    "constant": ({"env_id": f"{TOY}:Quiz", "ent_coef": 0}, 3, "same replies.*--ent-coef"),
    "critic": ({"env_kwargs": '{"high": 3, "tries": 1}', "learning_rate": 0}, 30, "--total-timesteps"),
    "invalid": ({"action_mode": "generate", "max_new_tokens": 1}, 5, "--action-mode score"),
    "cut": ({"action_mode": "generate", "max_new_tokens": 2}, 5, "--max-new-tokens"),
    "overflow": (scripted(padding=30) | {"max_context_tokens": 130}, 3, "--max-context-tokens"),
}


def diagnoses_of(model, folder, iterations, **settings):
    ppo.main(
        make_args(
            model, total_timesteps=12 * iterations, eval_episodes=0, save_every=100, run_dir=str(folder), **settings
        )
    )
    return read_lines(folder / "diagnoses.jsonl")


@pytest.mark.parametrize("name", BAD_SETTINGS)
def test_a_bad_setting_is_named_once_with_its_flag(name, model_dir, tmp_path, capsys):
    settings, iterations, advice = BAD_SETTINGS[name]
    found = diagnoses_of(model_dir(), tmp_path, iterations + 1, **settings)
    (message,) = [diagnosis["message"] for diagnosis in found if diagnosis["name"] == name]
    assert re.search(advice, message) and capsys.readouterr().err.count(message) == 1
    assert message.split(".")[0] in (tmp_path / "report.html").read_text("utf-8")
    assert f"\n| {name} |" in (Path(ppo.__file__).parent / "docs/troubleshooting.md").read_text("utf-8")


def test_positions_that_rescale_with_the_batch_are_a_mismatch(model_dir, tmp_path):
    model = shutil.copytree(model_dir(), tmp_path / "model")
    config = json.loads((model / "config.json").read_text())
    factors = {"short_factor": [1.0] * 8, "long_factor": [4.0] * 8, "original_max_position_embeddings": 90}
    config["rope_parameters"] |= {"rope_type": "longrope", **factors}  # as in Phi-3
    (model / "config.json").write_text(json.dumps(config))
    assert "mismatch" in [diagnosis["name"] for diagnosis in diagnoses_of(str(model), tmp_path / "run", 1)]


def test_a_resumed_run_does_not_repeat_itself(model_dir, tmp_path, capsys):
    diagnoses_of(model_dir(), tmp_path, 3, **scripted(rewards=[1]))
    assert len(diagnoses_of(model_dir(), tmp_path, 5, resume=str(tmp_path), **scripted(rewards=[1]))) == 1
    assert capsys.readouterr().err.count("nothing to compare") == 1


@pytest.mark.parametrize("file", HEALTHY, ids=lambda file: file.name)
def test_the_metrics_of_healthy_runs_raise_nothing(file):
    run = json.loads(gzip.decompress(file.read_bytes()))
    rows = run["metrics"]
    assert rows[-1]["charts/success_rate"] > 0.8
    assert [found for end in range(len(rows)) for found in diagnose(rows[: end + 1], run["settings"], str)] == []


@pytest.mark.parametrize(
    ("played", "share"), [("ax bx cx by", 0.75), ("ax ax by by", 0), ("ax bx ay by", 0.5), ("ax", 0), ("", None)]
)
def test_same_replies_counts_only_those_given_to_different_observations(played, share):
    episodes = []
    for observation, reply in played.split():
        episodes.append(Episode(0, [{"role": "user", "content": observation}], []))
        episodes[-1].add({"content": reply}, Step(f"end {len(episodes)}", 0, True, False, []))
    assert same_replies(episodes) == share


def test_rewards_that_dry_up_are_noticed():
    run = json.loads(gzip.decompress(HEALTHY[0].read_bytes()))
    rows = run["metrics"][:5] + [row | {"charts/reward_rate": 0} for row in run["metrics"][5:]]
    assert any(row["charts/reward_rate"] for row in rows) and "no reward" in dict(diagnose(rows, run["settings"], str))


@pytest.mark.parametrize(("bad_rows", "warned"), [(1, False), (10, True)])
def test_one_wild_explained_variance_does_not_blame_the_critic(bad_rows, warned):
    run = json.loads(gzip.decompress(HEALTHY[0].read_bytes()))
    rows = run["metrics"][:12]
    rows[-bad_rows:] = [
        row | {"losses/explained_variance": -9.4, "charts/success_rate": 0.3} for row in rows[-bad_rows:]
    ]
    assert ("critic" in dict(diagnose(rows, run["settings"] | {"vf_coef": 0.5}, str))) == warned


def evaluation(wins, episodes):
    return {"success_rate": wins / episodes, "episodes": episodes}


@given(st.integers(1, 500), st.floats(0, 1))
def test_an_interval_ends_where_the_score_test_rejects(episodes, share):
    result = evaluation(round(share * episodes), episodes)
    for bound in interval(result):
        distance = (result["success_rate"] - bound) ** 2
        assert distance == pytest.approx(1.959964**2 * bound * (1 - bound) / episodes, abs=1e-9)


def test_the_verdict_cries_wolf_about_one_time_in_twenty():
    pairs = np.random.default_rng(0).binomial(100, 0.3, (3000, 2))
    alarms = ["beyond noise" in verdict(evaluation(before, 100), evaluation(after, 100)) for before, after in pairs]
    assert 0.03 < np.mean(alarms) < 0.07
    assert verdict(evaluation(0, 10), evaluation(10, 10)) == (
        "Success went from 0.00 (95% interval 0.00 to 0.28) to 1.00 (95% interval 0.72 to 1.00): a gain beyond noise."
    )
    assert "a loss beyond noise" in verdict(evaluation(90, 100), evaluation(50, 100))
