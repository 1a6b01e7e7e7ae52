"""The benchmarks at their smallest, so that they still run when they are needed. Nothing here is timed."""

import json
import re
import runpy
import shlex
from importlib import import_module
from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch

import ppo_multiturn as ppo
from envs.__main__ import record
from envs.run import settings
from tiny import make_args, read_lines

BENCHMARKS = Path(__file__).parents[1] / "benchmarks"
RESULTS = (BENCHMARKS.parent / "docs/results.md").read_text("utf-8")
NEEDS_CARD = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA card")


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=NEEDS_CARD)])
def test_gpu_benchmark(device):
    main = runpy.run_path(str(BENCHMARKS / "gpu.py"))["main"]
    (row,) = main(sizes=("tiny",), quantizations=("nf4",), turns=2, contexts=(50,), device=device)
    assert row["fits"] and row["initial log-ratio"] < (1e-4 if device == "cpu" else 0.25)
    assert {"turns/s", "rollout turns/s", "plain rollout turns/s", "tokens/s at 50"} <= row.keys()


def test_speed_benchmark_counts_fewer_tokens_with_sharing(model_dir, tmp_path):
    main = runpy.run_path(str(BENCHMARKS / "speed.py"))["main"]
    main(("blackjack",), ("trl", "agilerl", "scoring"), repeats=1, model=model_dir(), out=tmp_path / "speed.json")
    shared, unshared = (row["iterations"][0] for row in json.loads((tmp_path / "speed.json").read_text()))
    assert 0 < shared["tokens/turn"] < unshared["tokens/turn"]
    assert shared.keys() == {"turns/s", "tokens/turn", "MB", "matmul share"}


def test_exact_blackjack(model_dir, tmp_path):
    blackjack = runpy.run_path(str(BENCHMARKS / "blackjack.py"))
    for policy, known in (lambda _: 0, -0.1829), (lambda _: 0.5, -0.3942), (lambda state: state[0] < 17, -0.0759):
        assert blackjack["exact_return"](policy) == pytest.approx(known, abs=5e-5)
    ppo.main(make_args(model_dir(), env_id="Blackjack-v1", eval_greedy=True, eval_episodes=2000, run_dir=str(tmp_path)))
    sampled = json.loads((tmp_path / "summary.json").read_text())["final_eval"]["mean_return"]
    assert blackjack["main"](tmp_path / "adapter") == pytest.approx(sampled, abs=0.07)  # three standard errors


@pytest.fixture
def learning(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    return import_module("learning")


def test_every_row_has_flags_that_its_script_takes(learning):
    for row in learning.ROWS.values():
        args = settings.parse(runpy.run_path(str(learning.ROOT / row.script))["Args"], shlex.split(row.flags))
        settings.check(vars(args), 0)
        assert row.adapter_of is None or row.adapter_of in learning.ROWS


def test_a_row_runs_after_the_one_it_builds_on_and_only_once(learning, model_dir, tmp_path, monkeypatch, capsys):
    task = f"--model {model_dir()} --quantization none --env-id GuessNumber-v0"
    online = f"{task} --num-envs 4 --num-steps 4 --total-timesteps 32 --eval-episodes 5"
    rows = {
        "clone": learning.Row(f"{task} --ppo-rounds 0", "ppo_offline.py", measure="afterwards", log_epsilon=0),
        "online": learning.Row(online, adapter_of="clone"),
    }
    monkeypatch.setattr(learning, "ROWS", rows)
    monkeypatch.setattr(learning, "EXPERT", "--env-id GuessNumber-v0 --policy expert --episodes 5")
    monkeypatch.setattr(learning, "EVALUATION", "--total-timesteps 0 --eval-episodes 5")
    learning.main(("online",), (7,), tmp_path)
    clone, trained = (learning.boil(tmp_path / f"{name}-7") for name in rows)
    assert clone["final_eval"]["episodes"] == 5 and clone["curves"]["turns"] == []
    assert json.loads((tmp_path / "online-7/args.json").read_text())["init_adapter"].endswith("clone-7/adapter")
    assert trained["curves"]["turns"] == [16, 32]
    monkeypatch.setattr(learning, "python", None)
    learning.main(("online",), (7,), tmp_path)
    assert capsys.readouterr().out.count(f"| `online` | 7 | 32 | {trained['final_eval']['success_rate']:.2f} (") == 2


def test_first_try_sets_a_run_between_random_and_best_play(learning, model_dir, tmp_path, monkeypatch, capsys):
    flags = f"--model {model_dir()} --quantization none --num-envs 2 --num-steps 4 --eval-episodes 30 --without barrier"
    monkeypatch.setitem(learning.ROWS, "cheese", learning.first_try("Cheese", 48, flags, learning.ABLATED))
    import_module("first_try").main(("cheese",), (1,), tmp_path)
    chance, trained, best, way = capsys.readouterr().out.splitlines()[-1].split(" | ")[4:8]
    assert float(chance) == pytest.approx((4 + 20) / 2, abs=1) and best == "20"
    assert float(way[:-1]) == pytest.approx(100 * (float(trained) - float(chance)) / (20 - float(chance)), abs=3)


@pytest.mark.parametrize(
    "task", ["Trailhead", "Pennies", "Cellar", "Errands", "Switchboard", "Lift", "Greenhouse", "Cheese", "Helpdesk"]
)
def test_each_first_try_task_without_luck_can_always_be_won(task, tmp_path):
    record(f"{BENCHMARKS}/first_try_tasks.py:{task}", tmp_path / "log.jsonl", policy="expert", episodes=20)
    assert all(episode["success"] for episode in read_lines(tmp_path / "log.jsonl"))


def test_runs_are_boiled_down_to_bins_and_a_table(learning, tmp_path, capsys):
    for seed, wins in (1, 0.5), (2, 1.0):
        (folder := tmp_path / f"a-b-{seed}").mkdir()
        final = {"episodes": 100, "success_rate": wins, "mean_return": wins / 5}
        (folder / "summary.json").write_text(
            json.dumps({"global_step": 800, "initial_eval": None, "final_eval": final})
        )
        figures = [{"charts/success_rate": n % 2, "charts/episodic_return": n, "charts/SPS": 5} for n in range(80)]
        rows = [json.dumps({"global_step": 10 * n, **own}) + "\n" for n, own in enumerate(figures, 1)]
        (folder / "metrics.jsonl").write_text("".join(rows))
    import_module("results").main(tuple(sorted(tmp_path.iterdir())), tmp_path / "out")
    assert (
        "| `a-b` | 1, 2 | 800 | 0.50 (0.40 to 0.60), 1.00 (0.96 to 1.00) | 0.75 | 0.15 | 3 |" in capsys.readouterr().out
    )
    curves = json.loads((tmp_path / "out.json").read_text())["a-b-2"]["curves"]
    assert curves["turns"] == list(range(20, 801, 20)) and set(curves["success_rate"]) == {0.5}
    assert len(ElementTree.parse(tmp_path / "out.svg").findall("{*}polyline")) == 2


@pytest.mark.parametrize("name", re.findall(r"\(results/(\w+)\.json\)", RESULTS))
def test_the_results_page_shows_the_committed_figures(learning, name):
    runs = json.loads((BENCHMARKS.parent / f"docs/results/{name}.json").read_text())
    assert "\n".join(learning.table(runs)) in RESULTS
    assert {run.rpartition("-")[0] for run in runs} <= learning.ROWS.keys()
