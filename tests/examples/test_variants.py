"""The examples that replace one piece of a script, and the one that needs none."""

import json
import runpy
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest
import torch
import transformers

import ppo_multiturn as online
import ppo_offline as offline
from envs import Pool
from envs.__main__ import record
from tiny import flatten, gradient, make_agent, make_args, plain_forward, plain_policy, read_lines

EXAMPLES = Path(__file__).parents[2] / "examples"
grpo, nlpo, eto, plain = (
    runpy.run_path(str(EXAMPLES / f"{name}.py")) for name in ("grpo", "nlpo", "eto", "use_adapter")
)


def test_grpo_compares_episodes_of_one_seed(model_dir):
    agent, pool = make_agent(model_dir(), num_envs=6)
    agent.args = args = grpo["Args"](**vars(agent.args), group_size=3)
    trajectories = grpo["collect"](agent, pool, 0)
    seeds = [episode.seed for episode in pool.report()[0]]
    assert seeds[0] == seeds[1] == seeds[2] != seeds[3] == seeds[4] == seeds[5]
    for trajectory, total in zip(trajectories, [4, 1, 1, 2, 2, 2], strict=True):
        for turn in trajectory:
            turn.reward = total / len(trajectory)
    grpo["assign_advantages"](trajectories, args)
    for trajectory, score in zip(trajectories, [2**0.5, -(0.5**0.5), -(0.5**0.5), 0, 0, 0], strict=True):
        assert [turn.advantage for turn in trajectory] == pytest.approx([score] * len(trajectory), abs=1e-5)


@pytest.mark.parametrize("architecture", ["llama", "gpt2"])
def test_nlpo_samples_and_trains_within_the_delayed_top_p(model_dir, architecture):
    policy, pool = make_agent(model_dir(architecture), action_mode="generate")
    copy, _ = make_agent(model_dir(architecture), action_mode="generate", seed=2)
    agent = nlpo["Agent"](nlpo["Args"](**vars(policy.args), top_p=0.5))
    agent.load_state_dict(policy.state_dict())
    agent.delayed = copy.adapter
    turns = flatten(online.collect(agent, pool, 2))
    for turn in turns:
        (action,) = turn.candidates
        banned = transformers.TopPLogitsWarper(0.5)(None, plain_forward(copy, turn.context, action)[0]).isinf()
        table, value = plain_forward(policy, turn.context, action)
        expected = table.masked_fill(banned, -torch.inf).log_softmax(-1)[range(len(action)), list(action)]
        torch.testing.assert_close((turn.logprobs, turn.value), (expected, value.item()), atol=1e-4, rtol=0)
    assert online.backward(agent, turns, 0.1)["log_ratio"] < 1e-4 and gradient(agent).isfinite().all()


def test_eto_pairs_by_task_and_its_gradient_is_dpos(model_dir, tmp_path):
    record("GuessNumber-v0", tmp_path / "log.jsonl", policy="expert", episodes=6)
    logged, settings = read_lines(tmp_path / "log.jsonl"), {"action_mode": "score", "micro_batch_tokens": 1}
    agent = offline.Agent(offline.Args(model=model_dir(), quantization="none", device="cpu", **settings))
    with closing(Pool("GuessNumber-v0", {}, 3, 1)) as pool:
        pairs = eto["explore"](agent, pool, logged)
        assert 0 < len(pairs) == sum(not episode.success for episode in pool.report()[0])
    assert {(better[-1].reward, worse[-1].reward) for better, worse in pairs} == {(1, 0)}
    offline.freeze(agent, [trajectory for pair in pairs for trajectory in pair])
    for weight in agent.adapter.values():
        weight.data += 0.05 * torch.randn_like(weight)

    def moved(trajectory):
        return sum((plain_policy(agent, turn)[0][turn.taken] - turn.logprobs).sum() for turn in trajectory)

    loss = -sum(torch.sigmoid(0.3 * (moved(better) - moved(worse))).log() for better, worse in pairs) / len(pairs)
    assert eto["backward"](agent, pairs, 0.3) == pytest.approx(loss.item(), abs=1e-4)
    weights = list(agent.adapter.values())
    torch.testing.assert_close(
        [w.grad for w in weights], list(torch.autograd.grad(loss, weights)), atol=1e-5, rtol=1e-3
    )


@pytest.mark.parametrize(
    ("name", "flags", "metric"),
    [
        ("grpo", "--total-timesteps 64 --num-envs 8 --num-steps 1", "losses/policy_loss"),
        (
            "nlpo",
            "--total-timesteps 24 --num-envs 4 --num-steps 2 --action-mode generate --kl-coef 0.1",
            "losses/reference_kl",
        ),
        ("eto", "--data log.jsonl", "losses/dpo_loss"),
    ],
)
def test_a_variant_runs_as_a_script(model_dir, tmp_path, name, flags, metric):
    record("GuessNumber-v0", tmp_path / "log.jsonl", policy="expert", episodes=12)
    flags += f" --model {model_dir()} --env-id GuessNumber-v0 --quantization none --eval-episodes 4 --run-dir run"
    subprocess.run([sys.executable, EXAMPLES / f"{name}.py", *flags.split()], cwd=tmp_path, check=True)
    assert any(row.get(metric) for row in read_lines(tmp_path / "run/metrics.jsonl"))
    assert json.loads((tmp_path / "run/summary.json").read_text())["final_eval"]["episodes"] == 4


def test_plain_peft_gives_the_trained_policys_reply(model_dir, tmp_path):
    task = {"env_id": f"{EXAMPLES}/parcels.py:Parcels", "max_new_tokens": 8}
    online.main(make_args(model_dir(), learning_rate=1e-2, eval_episodes=0, run_dir=str(tmp_path), **task))
    agent, pool = make_agent(model_dir(), trained=False, init_adapter=str(tmp_path / "adapter"), **task)
    episode, *_ = pool.step([{"content": pool.expert_action(slot)} for slot in range(4)])
    ((_, expected),) = agent.act([episode], online.PrefixTree(), greedy=True)
    assert plain["reply"](str(tmp_path / "adapter"), episode.messages, episode.tools) == expected["content"]
