"""The GPU benchmark at its smallest, so that it still runs when a card is at hand."""

import runpy
from pathlib import Path

import pytest
import torch

NEEDS_CARD = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA card")


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=NEEDS_CARD)])
def test_gpu_benchmark(device):
    main = runpy.run_path(str(Path(__file__).parents[1] / "benchmarks/gpu.py"))["main"]
    (row,) = main(sizes=("tiny",), quantizations=("nf4",), turns=2, contexts=(50,), device=device)
    assert row["fits"] and row["initial log-ratio"] < (1e-4 if device == "cpu" else 0.25)
    assert {"turns/s", "rollout turns/s", "plain rollout turns/s", "tokens/s at 50"} <= row.keys()
