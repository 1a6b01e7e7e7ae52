"""The loss, its gradient, the optimiser step and the KL penalty."""

import math

import pytest
import torch

import ppo_multiturn as ppo
from envs import UsageError
from tiny import TOY, flatten, gradient, make_agent, plain_policy, trainable

SCRIPTED = f"{TOY}:Scripted"


def rollout(agent, pool, steps=3):
    trajectories = ppo.collect(agent, pool, steps)
    for trajectory in trajectories:
        ppo.estimate_advantages(trajectory, 0.9, 0.8)
    return trajectories


def weights(agent):
    return torch.cat([weight.detach().flatten() for weight in trainable(agent)])


def sgd(agent, rate=1.0):
    return torch.optim.SGD(trainable(agent), lr=rate)


@pytest.mark.parametrize(("micro_batch_tokens", "limit"), [(1, 12.0), (90, 12.0), (4096, 12.0), (4096, 0.0)])
@pytest.mark.parametrize("mode", ["score", "generate"])
@pytest.mark.parametrize("architecture", ["llama", "t5"])
def test_gradient_is_textbook_ppo_at_any_micro_batch_size(
    model_dir, architecture, mode, micro_batch_tokens, limit, monkeypatch
):
    monkeypatch.setattr(ppo, "ENOUGH_ENTROPY", limit)
    agent, pool = make_agent(model_dir(architecture), action_mode=mode, env_id=SCRIPTED, num_envs=2)
    turns = flatten(rollout(agent, pool))
    for index, turn in enumerate(turns):
        if mode == "generate":  # unequal lengths
            turn.candidates, turn.logprobs = (turn.candidates[0][: index + 1],), turn.logprobs[: index + 1]
        turn.logprobs = turn.logprobs + (-0.5, 0.1, 0.5)[index % 3]  # ratios above, within and below the clip range
        turn.advantage = (1.0, -2.0)[index % 2]
    agent.args.micro_batch_tokens = micro_batch_tokens
    stats = ppo.backward(agent, turns, 0.3)
    actual = gradient(agent)

    for turn in turns:
        logprobs, entropy, _ = plain_policy(agent, turn)
        ratio = (logprobs[turn.taken] - turn.logprobs).exp()
        objective = torch.min(ratio * turn.advantage, ratio.clamp(0.8, 1.2) * turn.advantage).sum()
        bonus = logprobs.sum() / len(turn.candidates) if mode == "score" else entropy.sum().clamp(max=limit)
        loss = -objective - 0.3 * bonus
        (loss / len(turns)).backward()
    expected = gradient(agent)
    assert (actual - expected).norm() < 1e-4 * expected.norm()
    assert 0.5 < stats["clipfrac"] < 0.8 and stats["log_ratio"] == pytest.approx(0.5, abs=1e-3)


def test_gradient_clipping_clips(model_dir):
    agent, pool = make_agent(model_dir(), num_minibatches=1, max_grad_norm=0.01, vf_coef=0)
    before = weights(agent)
    metrics = ppo.update(agent, sgd(agent), rollout(agent, pool), 0.01)
    assert metrics["losses/grad_norm"] > 0.1
    assert (weights(agent) - before).norm().item() == pytest.approx(0.01, rel=1e-2)


@pytest.mark.parametrize(("num_envs", "steps"), [(1, 1), (2, 2)])
@pytest.mark.parametrize("reward", [0, 1])
def test_one_turn_minibatches_and_constant_rewards_stay_finite(model_dir, num_envs, steps, reward):
    settings = {"env_kwargs": f'{{"rewards": [{reward}]}}', "num_envs": num_envs, "num_minibatches": num_envs * steps}
    agent, pool = make_agent(model_dir(), trained=False, env_id=SCRIPTED, **settings)
    metrics = ppo.update(agent, sgd(agent, 0.01), rollout(agent, pool, steps), 0.01)
    assert all(map(math.isfinite, metrics.values())) and weights(agent).isfinite().all()
    assert metrics["losses/optimizer_steps"] == num_envs * steps


def test_a_non_finite_gradient_is_never_applied(model_dir):
    agent, pool = make_agent(model_dir())
    for part in agent.adapter.values(), agent.critic.parameters():
        next(iter(part)).register_hook(lambda grad: grad * math.inf)
    optimizer, before = torch.optim.Adam(trainable(agent)), weights(agent)
    metrics = ppo.update(agent, optimizer, rollout(agent, pool), 0.01)
    assert torch.equal(weights(agent), before) and not optimizer.state
    assert (metrics["losses/skipped_steps"], metrics["losses/optimizer_steps"]) == (2, 0)


def test_nothing_to_train_on_is_an_error(model_dir):
    agent, _ = make_agent(model_dir())
    with pytest.raises(UsageError, match="Nothing to train on"):
        ppo.update(agent, sgd(agent), [[]], 0.01)


@pytest.mark.parametrize(("target_kl", "steps"), [(None, 6), (1e-9, 1)])
def test_target_kl_stops_the_update(model_dir, target_kl, steps):
    agent, pool = make_agent(model_dir(), update_epochs=3, target_kl=target_kl)
    assert ppo.update(agent, sgd(agent, 0.1), rollout(agent, pool), 0.01)["losses/optimizer_steps"] == steps


def test_each_epoch_uses_every_turn_once_and_keeps_trajectories_whole(model_dir, monkeypatch):
    agent, pool = make_agent(model_dir(), update_epochs=2)
    trajectories, seen, backward = rollout(agent, pool), [], ppo.backward
    monkeypatch.setattr(ppo, "backward", lambda *inputs: seen.append(set(inputs[1])) or backward(*inputs))
    ppo.update(agent, sgd(agent, 0.01), trajectories, 0.01)
    assert seen[0] | seen[1] == seen[2] | seen[3] == set(flatten(trajectories)) and {len(s) for s in seen} == {6}
    assert all(sum(set(trajectory) <= minibatch for minibatch in seen) == 2 for trajectory in trajectories)


@pytest.mark.parametrize("mode", ["score", "generate"])
def test_kl_to_the_starting_policy_comes_out_of_the_reward(model_dir, mode):
    agent, pool = make_agent(model_dir(), action_mode=mode, env_id=SCRIPTED, kl_coef=0.5)
    turns, before = flatten(ppo.collect(agent, pool, 3)), weights(agent)
    with agent.model.disable_adapter():  # a new adapter starts as the base model
        kls = [(turn.logprobs - plain_policy(agent, turn)[0][turn.taken]).sum().item() for turn in turns]
    expected = [2 * turn.reward - 0.5 * kl for turn, kl in zip(turns, kls, strict=True)]
    assert ppo.shape_rewards(agent, turns, 2.0, 0.5) == pytest.approx(sum(kls) / len(kls), abs=1e-4)
    assert [turn.reward for turn in turns] == pytest.approx(expected, abs=1e-4)
    assert max(map(abs, kls)) > 0.01 and torch.equal(weights(agent), before)


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("quantization", ["none", "nf4", "int8"])
@pytest.mark.parametrize("architecture", ["llama", "t5"])
def test_every_lora_layer_learns_after_a_rollout_and_a_reference_pass(
    model_dir, architecture, quantization, checkpointing
):
    settings = {"quantization": quantization, "activation_checkpointing": checkpointing, "kl_coef": 0.1}
    agent, pool = make_agent(model_dir(architecture), action_mode="generate", **settings)
    quantised = [module for module in agent.modules() if type(module).__name__ in ("Linear4bit", "Linear8bitLt")]
    assert any(type(module).__module__.startswith("bitsandbytes") for module in quantised) == (quantization != "none")
    for module in quantised:
        module.support_avx512bf16_for_cpu = True  # as on CPUs where an eval-mode pass repacks the weights
    turns = flatten(rollout(agent, pool, 1))
    ppo.shape_rewards(agent, turns, 1.0, 0.1)
    ppo.backward(agent, turns, 0.01)
    assert len(agent.adapter) >= 28
    assert [name for name, weight in agent.adapter.items() if weight.grad is None or not weight.grad.any()] == []
