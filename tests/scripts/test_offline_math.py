"""The offline estimator and loss, against exact solutions and plain forward passes."""

import itertools
import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import ppo_multiturn as online
import ppo_offline as offline
from envs import Log
from envs.logs.shapes import Shape
from tiny import TOY, flatten, gradient, make_agent, plain_policy, trainable

STEPS, STATES, ACTIONS, GAMMA = 3, 2, 2, 0.9


class Process:
    """A random decision process, small enough to list every episode that the behaviour policy can make."""

    def __init__(self, seed):
        rng = np.random.default_rng(seed)
        self.rewards = rng.normal(size=(STEPS, STATES, ACTIONS))
        self.moves = rng.dirichlet(np.ones(STATES), (STEPS, STATES, ACTIONS))
        self.behaviour = rng.dirichlet(4 * np.ones(ACTIONS), (STEPS, STATES))
        self.policy = rng.dirichlet(np.ones(ACTIONS), (STEPS, STATES))

    def solve(self, policy):
        """Values and advantages by backward induction."""
        values, worth = np.zeros((STEPS + 1, STATES)), np.zeros_like(self.rewards)
        for step in reversed(range(STEPS)):
            worth[step] = self.rewards[step] + GAMMA * self.moves[step] @ values[step + 1]
            values[step] = (policy[step] * worth[step]).sum(-1)
        return values[:-1], worth - values[:-1, :, None]

    def estimate(self, values, max_weight, gae_lambda):
        """The script's targets for each state and advantages for each action, averaged over every episode."""
        targets, advantages, mass = (np.zeros_like(self.rewards) for _ in range(3))
        for path in itertools.product(itertools.product(range(STATES), range(ACTIONS)), repeat=STEPS):
            places = [(step, *pair) for step, pair in enumerate(path)]
            chance = math.prod(self.behaviour[place] for place in places)
            chance *= math.prod(self.moves[place][after[1]] for place, after in itertools.pairwise(places))
            turns = [
                offline.LoggedTurn(
                    (),
                    reward=self.rewards[place],
                    value=values[place[:2]],
                    logprobs=torch.tensor([self.policy[place]]).log(),
                    behaviour=torch.tensor([self.behaviour[place]]).log(),
                )
                for place in places
            ]
            for turn, following in itertools.pairwise(turns):
                turn.next_value = following.value
            offline.assign_advantages([turns], offline.Args(gamma=GAMMA, gae_lambda=gae_lambda, max_weight=max_weight))
            for place, turn in zip(places, turns, strict=True):
                mass[place] += chance
                targets[place] += chance * turn.target
                advantages[place] += chance * turn.advantage
        return targets.sum(-1) / mass.sum(-1), advantages / mass


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("max_weight", "gae_lambda"), [(1000, 0.8), (1000, 0), (1.2, 1)])
def test_the_critic_converges_to_the_true_values_of_the_policy_not_the_log(seed, max_weight, gae_lambda):
    process, values = Process(seed), np.zeros((STEPS, STATES))
    for _ in range(20):
        values, advantages = process.estimate(values, max_weight, gae_lambda)
    reachable = np.minimum(process.policy, max_weight * process.behaviour)  # the policy that a cap leaves
    true_values, true_advantages = process.solve(reachable / reachable.sum(-1, keepdims=True))
    np.testing.assert_allclose(values, true_values, atol=1e-4)
    np.testing.assert_allclose(advantages, true_advantages, atol=1e-4)
    assert np.abs(values - process.solve(process.behaviour)[0]).max() > 0.05


@given(st.lists(st.tuples(*[st.floats(-2, 2)] * 3), min_size=1, max_size=6), st.floats(0, 1), st.floats(0, 1))
def test_with_weights_of_one_it_is_gae(steps, gamma, gae_lambda):
    turns = [offline.LoggedTurn((), reward=r, value=v, next_value=n) for r, v, n in steps]
    expected = [replace(turn) for turn in turns]
    online.estimate_advantages(expected, gamma, gae_lambda)
    offline.estimate_vtrace(turns, gamma, gae_lambda)
    np.testing.assert_allclose(*([(t.advantage, t.target) for t in own] for own in (turns, expected)), atol=1e-9)


def test_the_estimated_gain_of_a_bandit_is_its_true_gain():
    rewards, counts = np.array([1.0, 0.2, -0.5]), [2, 5, 3]
    behaviour, old, new = np.array(counts) / 10, np.array([0.3, 0.3, 0.4]), np.array([0.6, 0.3, 0.1])
    logged = np.repeat(range(3), counts)
    before, after = (
        [offline.LoggedTurn((), logprobs=torch.tensor([policy[a]]).log(), advantage=rewards[a] + 7) for a in logged]
        for policy in (old, new)
    )
    for turn, action in zip(before, logged, strict=True):
        turn.weight = old[action] / behaviour[action]
    assert offline.estimate_gain(after, before) == pytest.approx((new - old) @ rewards)


def test_effective_turns():
    def effective(*weights):
        return offline.effective_turns([offline.LoggedTurn((), weight=weight) for weight in weights])

    assert [effective(2, 2, 2), effective(5, 0, 0), effective(1, 3)] == pytest.approx([3, 1, 1.6])


@given(st.lists(st.integers(0, 5), min_size=1, max_size=90), st.integers(1, 70))
def test_minibatches_hold_every_turn_once_in_equal_shares(contexts, size):
    turns = [offline.LoggedTurn((context,)) for context in contexts]
    batches = offline.minibatches(turns, size, np.random.default_rng(0))
    assert sorted(map(id, flatten(batches))) == sorted(map(id, turns))
    assert min(map(len, batches)) + 1 >= max(map(len, batches)) <= size


def played(model, mode, ending="terminated"):
    """The same episodes as the online script's turns and as the offline script reads them, with equal agents."""
    kwargs = f'{{"rewards": [0.5, 0, 1], "ending": "{ending}"}}'
    player, pool = make_agent(model, env_id=f"{TOY}:Scripted", env_kwargs=kwargs, action_mode=mode, history_turns=1)
    expected = online.collect(player, pool, 3)
    shared = {name: value for name, value in vars(player.args).items() if name in vars(offline.Args())}
    agent = offline.Agent(offline.Args(**shared | {"max_weight": 2.0, "clip_coef": 0.2, "kl_coef": 0.3}))
    agent.load_state_dict(player.state_dict())
    log = Log(Shape().episode(episode.record()) for episode in pool.report()[0])
    return agent, [offline.tokenize(agent.prompter, episode) for episode in log], expected


@pytest.mark.parametrize("architecture", ["llama", "gemma", "t5"])
@pytest.mark.parametrize("ending", ["terminated", "truncated"])
def test_a_logged_episode_reads_as_it_was_played(model_dir, architecture, ending):
    agent, trajectories, expected = played(model_dir(architecture), "score", ending)
    offline.freeze(agent, trajectories)
    offline.assign_advantages(trajectories, agent.args)
    for turn, true in zip(flatten(trajectories), flatten(expected), strict=True):
        assert (turn.context, turn.candidates, turn.taken) == (true.context, true.candidates, true.taken)
        numbers = [(own.reward, own.value, own.next_value) for own in (turn, true)]
        np.testing.assert_allclose(*numbers, atol=1e-4)
        assert turn.weight == pytest.approx(1, abs=1e-4)
    assert (trajectories[0][-1].next_value != 0) == (ending == "truncated")


@pytest.mark.parametrize("mode", ["score", "generate"])
@pytest.mark.parametrize("cloning", [True, False])
@pytest.mark.parametrize("micro_batch_tokens", [1, 1024])
def test_the_gradient_is_that_of_the_written_loss(model_dir, mode, cloning, micro_batch_tokens):
    agent, trajectories, _ = played(model_dir(), mode)
    agent.args.micro_batch_tokens, turns = micro_batch_tokens, flatten(trajectories)
    offline.freeze(agent, trajectories)
    loss = 0
    for turn in turns:
        turn.behaviour = turn.logprobs + 0.3 * torch.randn_like(turn.logprobs)
        turn.logprobs = turn.logprobs + 0.3 * torch.randn_like(turn.logprobs)
        turn.weight, turn.advantage, turn.target = torch.rand(1).item(), *torch.randn(2).tolist()
        logprobs, _, value = plain_policy(agent, turn)
        new = logprobs[turn.taken]
        ratio, drift = (new - turn.logprobs).exp(), (new - turn.behaviour).exp()
        objective = turn.weight * torch.min(ratio * turn.advantage, ratio.clamp(0.8, 1.2) * turn.advantage)
        own = -new if cloning else -objective + 0.3 * (drift - 1 - drift.log())
        loss += (own.sum() + 0.7 * 0.5 * (value - turn.target) ** 2) / len(turns)
    loss.backward()
    expected = gradient(agent)
    offline.backward(agent, turns, cloning, vf_coef=0.7)
    assert all(weight.grad is not None for weight in trainable(agent))
    torch.testing.assert_close(gradient(agent), expected, atol=2e-5, rtol=1e-3)


def test_context_turns_are_read_but_not_trained_and_the_task_after_them_is_kept(model_dir):
    agent, _, _ = played(model_dir(), "generate")
    texts = ["rules", "OK", "the task", "one", "b", "slip", "c", "two", "d", "three"]
    messages = [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]
    messages[5] |= {"loss": False, "reward": -1}
    turns = offline.tokenize(agent.prompter, Shape(skip_turns=1).episode({"messages": messages, "reward": 1}))
    decode = agent.prompter.tokenizer.decode
    assert [decode(turn.candidates[0]) for turn in turns] == ["one<|im_end|>", "two<|im_end|>", "three"]  # 5 tokens
    assert [turn.reward for turn in turns] == [-1, 0, 2]
    assert "slip" in decode(turns[1].context) and "rules\n\nthe task\n\nc<" in decode(turns[2].context)
