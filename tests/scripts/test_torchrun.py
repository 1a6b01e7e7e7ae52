"""Both scripts in two CPU processes."""

import json
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch

import ppo_multiturn as online
import ppo_offline as offline
from envs import UsageError
from envs.__main__ import record
from envs.run import settings
from tiny import gradient, make_agent, read_lines

TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
TORCHRUN += ["--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1"]
ONLINE = "--env-id GuessNumber-v0 --quantization none --lora-rank 4 --num-envs 3 --num-steps 3 --num-minibatches 2"


def ranked(script, flags, folder):
    command = [*TORCHRUN, Path(__file__).with_name("ranked.py"), script, *flags, "--run-dir", folder / "run"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr
    first, second = (torch.load(folder / f"rank{rank}.pt", weights_only=False) for rank in (0, 1))
    assert torch.equal(first["weights"], second["weights"]) and result.stdout.count("Loading") == 1
    return first, second


def test_online_gradients_are_those_of_the_joined_batch(model_dir, tmp_path):
    flags = f"{ONLINE} --model {model_dir()} --total-timesteps 72 --micro-batch-tokens 150 --max-grad-norm 1e9"
    flags += " --no-anneal --eval-episodes 5 --eval-every 2 --kl-coef 0.1 --adaptive-kl 0.01 --target-kl 1e-5"
    first, second = ranked("ppo_multiturn", [*flags.split(), "--learning-rate", "1e-2"], tmp_path)
    agent, pairs = make_agent(model_dir())[0], list(zip(first["steps"], second["steps"], strict=True))
    taken = [(mine, other) for mine, other in pairs if "gradient" in mine]
    assert first["reduces"] == second["reduces"] == len(taken) + len(first["fits"])
    assert len(taken) < len(pairs) and first["fits"]  # some updates stopped early, in both
    assert any(mine["packs"] != other["packs"] for mine, other in taken)
    for mine, other in taken:
        agent.load_state_dict(mine["before"], strict=False)
        turns = [
            online.Turn(**{k: v for k, v in t.items() if k != "following"}) for t in mine["turns"] + other["turns"]
        ]
        online.backward(agent, turns, 0.3)
        expected = gradient(agent)
        assert (mine["gradient"] - expected).norm() < 1e-4 * expected.norm()

    iteration = [
        [turn["advantage"] for step in rank["steps"][:2] for turn in step["turns"]] for rank in (first, second)
    ]
    assert abs(np.mean(iteration)) < 1e-6 < abs(np.mean(iteration[0]))
    assert [row["global_step"] for row in read_lines(tmp_path / "run/metrics.jsonl")] == [18, 36, 54, 72]
    seeds = [episode["seed"] for episode in read_lines(tmp_path / "run/episodes.jsonl")]
    assert len(set(seeds)) == len(seeds) and {seed % 2 for seed in seeds} == {0, 1}
    assert json.loads((tmp_path / "run/summary.json").read_text())["best_eval"]["episodes"] == 5


def test_offline_equals_one_process(model_dir, tmp_path):
    record("GuessNumber-v0", tmp_path / "log.jsonl", episodes=20)
    flags = f"--model {model_dir()} --quantization none --data {tmp_path}/log.jsonl --ppo-rounds 2".split()
    first, _ = ranked("ppo_offline", flags, tmp_path)
    offline.main(settings.parse(offline.Args, [*flags, "--run-dir", str(tmp_path / "alone")]))
    assert first["reduces"] == len(first["steps"])
    for together, alone in zip(
        *(read_lines(tmp_path / run / "metrics.jsonl") for run in ("run", "alone")), strict=True
    ):
        known = [name for name, value in alone.items() if value is not None and name != "charts/SPS"]
        assert [together[name] for name in known] == pytest.approx([alone[name] for name in known], rel=1e-3, abs=1e-4)


def test_a_stopped_run_saves_and_resumes_with_as_many_processes(model_dir, tmp_path):
    flags = f"{ONLINE} --model {model_dir()} --total-timesteps 90000 --save-every 999 --eval-episodes 0".split()
    run = subprocess.Popen(
        [*TORCHRUN, online.__file__, *flags, "--run-dir", tmp_path], stderr=subprocess.PIPE, text=True
    )
    while run.poll() is None and not (tmp_path / "metrics.jsonl").exists():
        time.sleep(0.1)
    run.send_signal(signal.SIGTERM)
    assert f"torchrun --nproc-per-node 2 {online.__file__} --resume {tmp_path}" in run.communicate(timeout=120)[1]
    step = json.loads((tmp_path / "progress.json").read_text())["global_step"]
    assert step == read_lines(tmp_path / "metrics.jsonl")[-1]["global_step"]
    more = ["--resume", str(tmp_path), "--total-timesteps", str(step + 18)]
    with pytest.raises(UsageError, match="had 2 process"):
        online.main(settings.parse(online.Args, more))
    subprocess.run([*TORCHRUN, online.__file__, *more], check=True, timeout=300)
    assert [row["global_step"] for row in read_lines(tmp_path / "metrics.jsonl")] == list(range(18, step + 19, 18))
