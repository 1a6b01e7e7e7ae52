"""HTTP-v0 against examples/serve.py, on the loopback address."""

import json
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

import ppo_multiturn as ppo
from envs import Pool, UsageError, make
from envs.adapters import http
from envs.errors import EnvironmentFailure
from tiny import make_args

ROOT = Path(__file__).parents[2]
MOODY = """
import time

class Moody:
    def reset(self, seed):
        return "hello", {}

    def step(self, action):
        time.sleep(2 * (action == "sleep"))
        return action * 9, 1 / (action != "break"), False, False, {}
"""


@pytest.fixture
def serve(tmp_path):
    (tmp_path / "moody.py").write_text(MOODY)
    servers = []

    def start(environment, python=(), **kwargs):
        command = [sys.executable, *python, ROOT / "examples/serve.py", environment, "--kwargs", json.dumps(kwargs)]
        servers.append(subprocess.Popen([*command, "--port", "0"], cwd=tmp_path, stdout=subprocess.PIPE, text=True))
        return servers[-1].stdout.readline().split()[-1], servers[-1]

    yield start
    for server in servers:
        server.kill()
        server.communicate()


@pytest.mark.parametrize(("env_id", "workers"), [("GuessNumber-v0", 0), (f"{ROOT}/examples/parcels.py:Parcels", 2)])
def test_sessions_play_as_local_environments_do(serve, env_id, workers):
    url, _ = serve("envs:make", env_id=env_id)
    played = []
    for name, kwargs, count in (env_id, {}, 0), ("HTTP-v0", {"url": url}, workers):
        with closing(Pool(name, kwargs, 3, 1, count)) as pool:
            for _ in range(7):
                pool.step([{"content": pool.expert_action(slot)} for slot in range(3)])
            played.append(([episode.record() for episode in pool.report()[0]], pool.preference("max_new_tokens", 0)))
    assert played[0] == played[1] and len(played[0][0]) >= 3


def test_a_run_trains_through_the_server(serve, model_dir, tmp_path):
    url, _ = serve("envs:make", env_id="GuessNumber-v0")
    local = ppo.main(make_args(model_dir(), run_dir=str(tmp_path / "local")))
    task = {"env_id": "HTTP-v0", "env_kwargs": json.dumps({"url": url})}
    assert ppo.main(make_args(model_dir(), run_dir=str(tmp_path / "served"), **task)) == local


@pytest.mark.parametrize(("reply", "cause"), [("sleep", "was silent for 0.5 s"), ("break", "500: ZeroDivisionError")])
def test_a_slow_or_failing_step_costs_one_episode(serve, reply, cause):
    url, _ = serve("moody:Moody", python=["-S"])  # with no package installed
    with closing(Pool("HTTP-v0", {"url": url, "timeout": 0.5}, 2, 1)) as pool:
        failed, other = pool.step([{"content": reply}, {"content": "a"}])
        assert failed.truncated and cause in failed.failure and not other.done
        assert [len(episode.replies) for episode in pool.step([{"content": "a"}] * 2)] == [1, 2]
        assert pool.failures == 1


def test_a_server_that_goes_away_stops_the_run_and_is_named(serve):
    url, server = serve("moody:Moody")
    with closing(Pool("HTTP-v0", {"url": url}, 1, 1)) as pool:
        server.kill()
        server.wait()
        with pytest.raises(EnvironmentFailure, match=f"Cannot reach {url}.*Is the server running"):
            pool.step([{"content": "a"}])


def test_bad_addresses_and_answers_are_refused(serve, monkeypatch):
    with pytest.raises(UsageError, match="begins with http"):
        make("HTTP-v0", url="tasks.jsonl")
    env = make("HTTP-v0", url=serve("moody:Moody")[0])
    env.reset(seed=1)
    monkeypatch.setattr(http, "MAX_ANSWER_BYTES", 200)
    with pytest.raises(http.ServerError, match="limit of 200 bytes"):
        env.step("x" * 30)
