"""Programs of version 0.1, copied out, against today's package. `released/` holds them byte for byte."""

import importlib
import importlib.util
import json
import shutil
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest
import torch

import envs
import ppo_multiturn as online
import ppo_offline as offline
from envs import compat
from envs.__main__ import record
from tiny import TOY, flatten, make_args, read_lines

RELEASED = Path(__file__).with_name("released")
SMALL = "--env-id GuessNumber-v0 --quantization none --lora-rank 4 --eval-episodes 2 --num-envs 4 --run-dir run"
ONLINE, OFFLINE = "--total-timesteps 16 --num-steps 2", "--data log.jsonl --ppo-rounds 1 --bc-epochs 1"


@pytest.mark.parametrize(
    ("files", "flags", "metric"),
    [
        (["ppo_multiturn.py"], f"{ONLINE} --env-workers 1", "losses/policy_loss"),
        (["examples/eto.py", "ppo_offline.py"], OFFLINE, "losses/dpo_loss"),
        # Alone in their folder, these import today's scripts.
        (["examples/grpo.py"], ONLINE, "losses/entropy"),
        (
            ["examples/nlpo.py"],
            f"{ONLINE} --action-mode generate --max-new-tokens 3 --kl-coef 1",
            "losses/reference_kl",
        ),
        (["examples/eto.py"], OFFLINE, "losses/dpo_loss"),
    ],
    ids=lambda value: "+".join(value) if isinstance(value, list) else "",
)
def test_a_copied_program_runs(model_dir, tmp_path, files, flags, metric):
    for file in files:
        shutil.copy(RELEASED / file, tmp_path)
    record("GuessNumber-v0", tmp_path / "log.jsonl", policy="expert", episodes=8)
    command = [sys.executable, Path(files[0]).name, "--model", model_dir(), *f"{SMALL} {flags}".split()]
    subprocess.run(command, cwd=tmp_path, check=True, timeout=300)
    assert any(row.get(metric) for row in read_lines(tmp_path / "run/metrics.jsonl"))


@pytest.mark.parametrize("name", ["locked_door.py:LockedDoor", "parcels.py:Parcels", "cartpole.py:cartpole"])
def test_a_copied_environment_plays(name):
    with closing(envs.Pool(f"{RELEASED}/examples/{name}", {}, 1, 0)) as pool:
        assert len(pool.step([{"content": "left"}])[0].replies) == 1


@pytest.mark.parametrize("old", compat.MOVED)
def test_an_old_module_is_the_new_one(old):
    assert importlib.import_module(f"envs.{old}") is importlib.import_module(f"envs.{compat.MOVED[old]}")


@pytest.mark.parametrize("script", [online, offline], ids=["online", "offline"])
def test_a_script_still_has_all_that_it_defined(script, released):
    old = released(script.__name__)
    defined = {name: value for name, value in vars(old).items() if getattr(value, "__module__", "") == old.__name__}
    constants = [name for name in vars(old) if name.isupper()]
    assert [name for name in [*defined, *constants] if not hasattr(script, name) and name != "AnyTurn"] == []
    for name, kind in defined.items():
        if isinstance(kind, type):
            assert [member for member in vars(kind) if not hasattr(getattr(script, name), member)] == []


def test_a_function_is_replaced_under_its_old_name(model_dir, tmp_path, monkeypatch):
    calls, descend = [], online.descend
    monkeypatch.setitem(vars(online), "judge", lambda trajectories, args: calls.append("judge"))
    monkeypatch.setitem(vars(online), "descend", lambda *inputs: calls.append("descend") or descend(*inputs))
    online.main(make_args(model_dir(), total_timesteps=12, eval_episodes=0, run_dir=str(tmp_path)))
    assert calls[:3] == ["judge", "descend", "descend"]


def test_an_agent_may_bring_layers_of_its_own_as_the_critic(model_dir, tmp_path, monkeypatch):
    class Agent(online.Agent):
        def __init__(self, args):
            super().__init__(args)
            self.critic = torch.nn.Sequential(torch.nn.Linear(64, 8), torch.nn.ReLU(), torch.nn.Linear(8, 1))

    monkeypatch.setattr(online, "Agent", Agent)
    online.main(make_args(model_dir(), env_id=f"{TOY}:Scripted", eval_episodes=0, run_dir=str(tmp_path)))
    critic = torch.load(tmp_path / "checkpoint.pt", weights_only=True)["critic"]
    assert critic["2.weight"].shape == (1, 8) and critic["returns_seen"] == 24


@pytest.mark.parametrize(("architecture", "mode"), [("t5", "score"), ("llama", "generate")])
def test_a_released_run_is_the_same_policy_and_critic_and_resumes(
    model_dir, tmp_path, released, capsys, architecture, mode
):
    old, settings = released("ppo_multiturn"), {"action_mode": mode, "ent_coef": 0.1, "learning_rate": 0.01}
    args = make_args(model_dir(architecture), env_id=f"{TOY}:Scripted", run_dir=str(tmp_path), **settings)
    old.main(old.Args(**vars(args)))
    rollouts = []
    for script in old, online:
        with closing(envs.Pool(args.env_id, {}, 4, 1)) as pool:
            agent = script.Agent(script.resolve(script.Args(**vars(args) | {"resume": str(tmp_path)}), pool))
            agent.rng.manual_seed(0)
            turns = flatten(script.collect(agent, pool, 3))
        rollouts.append([(turn.candidates[turn.taken], turn.logprobs, turn.value) for turn in turns])
    torch.testing.assert_close(*rollouts, atol=1e-5, rtol=0)
    for turns, said in (36, 1), (48, 0):
        assert online.main(online.Args(resume=str(tmp_path), total_timesteps=turns))["global_step"] == turns
        assert capsys.readouterr().out.count("saved by version 0.1") == said


@pytest.mark.parametrize("mode", ["score", "generate"])
def test_offline_training_is_that_of_the_release(model_dir, tmp_path, released, mode):
    record("GuessNumber-v0", tmp_path / "log.jsonl", episodes=16)
    settings = {"data": (str(tmp_path / "log.jsonl"),), "action_mode": mode, "ppo_rounds": 2, "held_out": 0.3}
    for script, folder in (offline, "new"), (released("ppo_offline"), "old"):
        policy = {"model": model_dir(), "quantization": "none", "lora_rank": 4}
        script.main(script.Args(run_dir=str(tmp_path / folder), **policy, **settings))
    assert_same_run(tmp_path / "new", tmp_path / "old", corrected=["losses/approx_kl"])


def assert_same_run(new, old, corrected=()):
    settings = [json.loads((run / "args.json").read_text()) | {"run_dir": None} for run in (new, old)]
    assert settings[0] == settings[1]
    for rows in zip(read_lines(new / "metrics.jsonl"), read_lines(old / "metrics.jsonl"), strict=True):
        skipped = ["charts/SPS", *corrected]
        ours, theirs = ({k: v for k, v in row.items() if v is not None and k not in skipped} for row in rows)
        assert ours == pytest.approx(theirs, rel=1e-3, abs=1e-5)
    ours, theirs = (torch.load(run / "checkpoint.pt", weights_only=True) for run in (new, old))
    for part in "adapter", "critic":
        torch.testing.assert_close(
            {name: ours[part][name] for name in theirs[part]}, theirs[part], atol=1e-5, rtol=1e-3
        )
