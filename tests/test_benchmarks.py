"""The benchmarks at their smallest, so that they still run when they are needed. Nothing here is timed."""

import json
import runpy
from pathlib import Path

import pytest
import torch
from tiny import make_args

import ppo_multiturn as ppo

BENCHMARKS = Path(__file__).parents[1] / "benchmarks"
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
