"""The online critic and its units, and what follows from them: the size of rewards changes nothing."""

import json

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import ppo_multiturn as ppo
from tiny import TOY, make_agent, make_args, plain_forward, read_lines


@given(st.lists(st.lists(st.floats(-50, 50, width=16), min_size=1, max_size=5), min_size=1, max_size=5))
def test_the_units_are_those_of_all_returns_so_far(batches):
    critic = ppo.Critic(ppo.make_critic(2), 2)
    for returns in batches:
        ppo.calibrate(critic, torch.zeros(1, 2), np.array(returns))
    everything = np.concatenate(batches)
    assert critic.return_std.item() == pytest.approx(everything.std(), abs=1e-3)
    assert critic(torch.randn(1, 2)).item() == pytest.approx(everything.mean(), abs=1e-4)


def test_states_are_standardised_but_a_still_feature_is_not_blown_up():
    critic = ppo.Critic(ppo.make_critic(2), 2)
    ppo.calibrate(critic, torch.tensor([[98.0, 7.0], [102.0, 7.0]]), np.ones(2))
    assert critic.state_mean.tolist() == [100, 7]
    assert critic.state_std.square().tolist() == pytest.approx([4.2, 0.2])


def test_it_tells_apart_states_that_barely_differ_and_leaves_the_policy_alone(model_dir, monkeypatch):
    agent, _ = make_agent(model_dir(), trained=False)
    turns = [ppo.Turn((9, 8, 5 + number % 2), target=1000 + 3 * (number % 2)) for number in range(8)]
    states = torch.randn(64) + 0.01 * torch.randn(2, 64).repeat(4, 1)
    monkeypatch.setattr(ppo, "context_states", lambda *_: states)
    optimizer, before = ppo.make_optimizer(agent), ppo.copy_weights(agent.adapter)
    losses = [ppo.fit_critic(agent, optimizer, turns) for _ in range(4)]
    assert losses[0] == pytest.approx(0.5) and losses[-1] < 0.05
    assert agent.values(turns, states)[:2].tolist() == pytest.approx([1000, 1003], abs=0.4)
    torch.testing.assert_close(dict(agent.adapter), before, atol=0, rtol=0)


@pytest.mark.parametrize("architecture", ["llama", "t5"])
def test_it_is_fitted_on_the_states_that_the_next_rollout_will_see(model_dir, architecture):
    agent, pool = make_agent(model_dir(architecture), env_id=f"{TOY}:Scripted", micro_batch_tokens=60)
    turns = ppo.flatten(ppo.collect(agent, pool, 3))
    values = agent.values(turns, ppo.context_states(agent, turns)).tolist()
    assert values == pytest.approx([plain_forward(agent, turn.context, (0,))[1].item() for turn in turns], abs=1e-5)


@pytest.mark.parametrize(("reward", "vf_coef"), [(0, 0.5), (1, 0)])
def test_without_a_reward_or_a_weight_it_stays_as_it_is(model_dir, reward, vf_coef):
    agent, _ = make_agent(model_dir(), trained=False, vf_coef=vf_coef)
    assert ppo.fit_critic(agent, ppo.make_optimizer(agent), [ppo.Turn((9, 8), target=reward)]) == 0
    assert not agent.critic.returns_seen


def test_the_floor_under_advantages_follows_the_returns(model_dir, monkeypatch):
    agent, pool = make_agent(model_dir(), trained=False, env_id=f"{TOY}:Scripted", gamma=0.0)
    seen, assign = [], ppo.assign_advantages
    monkeypatch.setattr(ppo, "assign_advantages", lambda *inputs: seen.append(inputs[2]) or assign(*inputs))
    optimizer, progress = ppo.make_optimizer(agent), ppo.Progress(0, None)
    for _ in range(2):
        ppo.iterate(agent, optimizer, pool, progress)
    assert seen == pytest.approx([0, np.std([0, 0, 1])])


@pytest.mark.parametrize(("mode", "cost"), [("score", 0), ("score", 2), ("generate", 2)])
def test_rewards_of_any_size_give_the_same_run(model_dir, tmp_path, mode, cost):
    runs = []
    for scale in 1, 1000, 0.001:
        task = {"env_id": f"{TOY}:Paid", "env_kwargs": json.dumps({"scale": scale, "cost": cost}), "action_mode": mode}
        run = tmp_path / str(scale)
        ppo.main(make_args(model_dir(), total_timesteps=60, learning_rate=1e-3, run_dir=str(run), **task))
        losses = [{k: v for k, v in row.items() if "losses/" in k} for row in read_lines(run / "metrics.jsonl")]
        runs.append((losses, torch.load(run / "checkpoint.pt", weights_only=True)["adapter"]))
    for other in runs[1:]:
        torch.testing.assert_close(other, runs[0], atol=1e-4, rtol=1e-3)


def test_an_action_that_the_model_rules_out_comes_into_play(model_dir, tmp_path):
    settings = {"num_envs": 16, "num_steps": 1, "total_timesteps": 480, "eval_episodes": 20, "save_every": 100}
    summary = ppo.main(
        make_args(model_dir(), env_id=f"{TOY}:Habit", learning_rate=0.03, run_dir=str(tmp_path), **settings)
    )
    assert summary["initial_eval"]["success_rate"] == 0 and summary["final_eval"]["success_rate"] > 0.25
