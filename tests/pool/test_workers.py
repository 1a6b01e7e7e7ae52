"""Environments in worker processes, and environments that misbehave."""

import json
import os
import random
import signal
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

import ppo_multiturn as ppo
from envs import Pool, UsageError
from envs.errors import EnvironmentFailure
from envs.run import settings
from tiny import TOY, make_args, read_lines

UNRULY = f"{TOY}:Unruly"


def first_action(episodes):
    return [{"content": episode.actions[0]} for episode in episodes]


def play(workers, steps=7, env_id=UNRULY, **kwargs):
    with closing(Pool(env_id, kwargs, 3, seed=0, workers=workers, timeout=3)) as pool:
        for _ in range(steps):
            pool.step(first_action(pool.episodes))
        return {episode.seed: episode for episode in pool.report()[0]}, pool.failures


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def living(folder):
    """The recorded processes that still run. One that has ended but awaits its parent does not."""
    pids = ",".join(file.name for file in folder.iterdir())
    states = subprocess.run(["ps", "-o", "stat=", "-p", pids], capture_output=True, text=True).stdout.split()
    return [state for state in states if not state.startswith("Z")]


def test_workers_give_the_same_episodes_and_keep_prints_and_seeding_to_themselves(capfd):
    before = random.getstate(), np.random.get_state()[1].tolist()
    expected = play(workers=0)
    assert "chatter" in capfd.readouterr().out and len(expected[0]) == 6
    assert play(workers=2) == play(workers=3) == expected
    assert capfd.readouterr() == ("", "")
    assert (random.getstate(), np.random.get_state()[1].tolist()) == before


def test_a_training_run_is_the_same_in_workers(model_dir, tmp_path):
    for workers in 0, 2:
        ppo.main(make_args(model_dir(), env_workers=workers, run_dir=str(tmp_path / str(workers))))
    for name in "episodes.jsonl", "summary.json", "adapter/adapter_model.safetensors":
        assert (tmp_path / "0" / name).read_bytes() == (tmp_path / "2" / name).read_bytes()


@pytest.mark.parametrize(
    ("fault", "workers", "cause"),
    [
        ("raise", 0, "the floor gave way"),
        ("raise", 1, "the floor gave way"),
        ("exit", 1, "exited with status 3"),
        ("hang", 2, "no answer within 3 seconds"),
    ],
)
def test_a_failure_costs_one_episode_even_where_a_worker_is_shared(fault, workers, cause, capfd):
    healthy, _ = play(workers=0)
    episodes, failures = play(workers, fault=fault, bad_games=[2])
    failed = episodes.pop(2)
    assert failures == 1 and cause in failed.failure and cause in capfd.readouterr().err
    assert fault == "exit" or "toy_envs.py" in failed.failure  # says where, even for a hang
    assert failed.truncated and not failed.terminated and not failed.success and len(failed.replies) == 2
    assert episodes == {seed: episode for seed, episode in healthy.items() if seed != 2}


def test_a_seed_that_cannot_reset_is_passed_over():
    episodes, failures = play(workers=0, fault="reset", bad_games=[2])
    assert failures >= 1 and len(episodes) == 6 and all(episode.terminated for episode in episodes.values())


def test_a_broken_contract_in_a_worker_is_an_error_at_once():
    with pytest.raises(UsageError, match="reward is nan"):
        play(workers=1, steps=1, env_id=f"{TOY}:Broken", fault="nan")


def test_repeated_failure_stops_the_run_with_a_checkpoint_and_the_traceback(model_dir, tmp_path):
    env = {"env_id": UNRULY, "env_kwargs": '{"fault": "raise"}', "env_workers": 1, "eval_episodes": 0}
    with pytest.raises(EnvironmentFailure, match=r"(?s)5 times in a row.*Traceback.*floor gave way.*--resume"):
        ppo.main(make_args(model_dir(), total_timesteps=120, save_every=100, run_dir=str(tmp_path), **env))
    assert [row["charts/env_failures"] for row in read_lines(tmp_path / "metrics.jsonl")] == [4, 12, 16]
    assert "floor gave way" in read_lines(tmp_path / "episodes.jsonl")[0]["failure"]
    flags = ["--resume", str(tmp_path), "--total-timesteps", "48", "--env-workers", "0"]
    assert ppo.main(settings.parse(ppo.Args, flags))["global_step"] == 48
    assert [row["global_step"] for row in read_lines(tmp_path / "metrics.jsonl")] == [12, 24, 36, 48]


@pytest.mark.parametrize("ending", [None, signal.SIGINT, signal.SIGKILL])
def test_no_process_outlives_the_run(tmp_path, ending):
    program = f"""
import signal
from contextlib import closing
from envs import Pool
signal.signal(signal.SIGINT, signal.default_int_handler)
with closing(Pool({UNRULY!r}, {json.dumps({"fault": "hang", "pid_folder": str(tmp_path)})}, 2, 0, workers=2)) as pool:
    pool.step([dict(content="go")] * 2)
    print(flush=True)
    if {bool(ending)}:
        pool.step([dict(content="go")] * 2)
"""
    root = Path(ppo.__file__).parent
    with subprocess.Popen([sys.executable, "-c", program], stdout=subprocess.PIPE, cwd=root) as trainer:
        trainer.stdout.readline()
        if ending:
            time.sleep(0.5)  # into the step that hangs
            assert len(living(tmp_path)) == 4
            os.kill(trainer.pid, ending)
        trainer.wait(60)
    assert len(list(tmp_path.iterdir())) == 4
    wait_until(lambda: not living(tmp_path))
