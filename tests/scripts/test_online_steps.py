"""Each step of the online algorithm by itself, against values worked out by hand."""

import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import ppo_multiturn as ppo
from envs import Pool
from tiny import TOY, gradient, make_agent, make_args, read_lines, trainable

SCRIPTED = f"{TOY}:Scripted"


def ended(rewards):
    return [[ppo.Turn((), reward=reward, done=True)] for reward in rewards]


@pytest.mark.parametrize(
    ("rewards", "return_std", "advantages"),
    [
        ([1, 5], 1, [-1, 1]),
        ([3, 3.06], 1, [-0.1, 0.1]),
        ([3, 3.06], 0, [-1, 1]),
        ([0, 0], 0, [0, 0]),
        ([0.3, 0.1 + 0.2], 0, [0, 0]),
        ([0.15], 1, [0.5]),
    ],
    ids=["unit size", "the floor", "before any return", "no reward", "rounding", "one turn"],
)
def test_advantages_are_centred_and_scaled_but_noise_is_not_blown_up(rewards, return_std, advantages):
    trajectories = ended(rewards)
    ppo.assign_advantages(trajectories, ppo.Args(), return_std)
    assert [turn.advantage for (turn,) in trajectories] == pytest.approx(advantages, abs=1e-9)
    assert [turn.reply for (turn,) in trajectories] == [{"value": 0, "advantage": reward} for reward in rewards]


def test_gamma_and_lambda_each_do_their_own_job():
    turns = [ppo.Turn((), value=1, next_value=2), ppo.Turn((), reward=6, value=2, done=True)]
    ppo.assign_advantages([turns], ppo.Args(gamma=0.5, gae_lambda=0.25))
    assert [turn.target for turn in turns] == [0.5 * (0.75 * 2 + 0.25 * 6), 6]


def test_the_loss_and_its_terms():
    ratios, advantages = torch.tensor([2.0, 2.0, 0.5, 0.5, 1.1]), torch.tensor([1.0, -1.0, 1.0, -1.0, 2.0])
    loss, terms = ppo.ppo_loss(ratios.log() - 3, -3 * torch.ones(5), advantages, torch.tensor([1.0, 2.0]), 0.2, 0.1)
    assert terms["policy_loss"].tolist() == pytest.approx([-1.2, 2, -0.5, 0.8, -2.2])
    assert terms["clipfrac"].tolist() == [True, True, True, True, False]
    assert terms["approx_kl"].tolist() == pytest.approx([r - 1 - math.log(r) for r in ratios.tolist()], abs=1e-6)
    assert terms["log_ratio"].tolist() == pytest.approx([math.log(2)] * 4 + [math.log(1.1)], abs=1e-6)
    assert loss.item() == pytest.approx(-1.1 - 0.1 * 3)


@given(st.lists(st.floats(-80, 0), min_size=2, max_size=6))
def test_the_bonus_pulls_towards_every_listed_action_however_sure_the_policy_is(scores):
    scores = torch.tensor(scores, requires_grad=True)
    ppo.exploration_bonus(scores.log_softmax(0), torch.zeros(1), scoring=True).backward()
    torch.testing.assert_close(scores.grad, 1 / len(scores) - scores.detach().softmax(0))


def test_free_text_is_paid_for_a_limited_entropy():
    bonuses = [ppo.exploration_bonus(-torch.ones(2), torch.tensor([0.5, last]), scoring=False) for last in (1.0, 9.0)]
    assert bonuses == pytest.approx([1.5, 2.3])


def test_explained_variance():
    def explained(values, targets):
        return ppo.explained_variance([ppo.Turn((), value=v, target=t) for v, t in zip(values, targets, strict=True)])

    assert [explained([5, 9], [0, 4]), explained([1, 3], [0, 4]), explained([1, 3], [2, 2])] == [1, 0.75, 0]


@pytest.fixture(scope="module")
def agent(model_dir):
    return make_agent(model_dir(), total_timesteps=100, learning_rate=0.01, ent_coef=0.4, critic_warmup=2)[0]


@pytest.mark.parametrize(
    ("step", "anneal", "rate", "bonus"),
    [(0, True, 0.01, 0.4), (25, True, 0.01, 0.225), (75, True, 0.005, 0.025), (75, False, 0.01, 0.4)],
)
def test_annealing(agent, step, anneal, rate, bonus):
    agent.args.anneal, optimizer = anneal, ppo.make_optimizer(agent)
    assert ppo.schedule(agent, optimizer, ppo.Progress(0, None, global_step=step)) == pytest.approx(bonus)
    assert [group["lr"] for group in optimizer.param_groups] == pytest.approx([rate, agent.args.critic_learning_rate])
    assert [id(w) for group in optimizer.param_groups for w in group["params"]] == list(map(id, trainable(agent)))


def test_each_iteration_and_seed_draws_anew_and_the_warm_up_ends(agent):
    seeds = []
    for agent.args.seed, iteration, learns in (1, 1, False), (1, 2, True), (2, 1, False):
        ppo.schedule(agent, ppo.make_optimizer(agent), ppo.Progress(0, None, iteration))
        seeds.append(agent.rng.initial_seed())
        assert {weight.requires_grad for weight in agent.adapter.values()} == {learns}
    assert len(set(seeds)) == 3


def test_each_epoch_is_shuffled_anew():
    agent = SimpleNamespace(args=ppo.Args(num_minibatches=1, update_epochs=2), rng=torch.Generator(), device="cpu")
    first, second = ppo.minibatches(agent, [[number] for number in range(20)])
    assert sorted(first) == sorted(second) == list(range(20)) and first != second


def test_each_step_follows_the_gradient_of_its_own_minibatch(model_dir):
    agent, pool = make_agent(model_dir(), num_minibatches=1, update_epochs=2)
    trajectories = ppo.collect(agent, pool, 2)
    ppo.assign_advantages(trajectories, agent.args)
    metrics = ppo.update(agent, torch.optim.SGD(trainable(agent), lr=0), trajectories, 0.3)
    agent.zero_grad()
    ppo.backward(agent, ppo.flatten(trajectories), 0.3)
    norm = gradient(agent).norm().item()
    assert metrics["losses/grad_norm"] == pytest.approx(norm, rel=1e-3)


def test_greedy_scoring_takes_the_likeliest_action(model_dir):
    agent, pool = make_agent(model_dir(), num_envs=8)
    for turn, reply in agent.act(pool.episodes, ppo.PrefixTree(), greedy=True):
        policy = agent([turn])[0][0]
        assert reply["content"] == reply["actions"][policy.argmax()]
        assert turn.logprobs.item() == pytest.approx(policy.max().item(), abs=1e-5)


@pytest.mark.parametrize(("target", "factor"), [(None, 1), (0.1, 1.2), (2, 1.1), (50, 0.8)])
def test_an_iteration_hands_its_settings_on_and_adapts_the_kl_penalty(model_dir, monkeypatch, target, factor):
    agent, pool = make_agent(model_dir(), reward_scale=3.0, adaptive_kl=target, ent_coef=0.4)
    seen, update = [], ppo.update
    monkeypatch.setattr(ppo, "shape_rewards", lambda _, __, *settings: seen.append(settings) or 2.2)
    monkeypatch.setattr(ppo, "update", lambda *inputs: seen.append(inputs[-1]) or update(*inputs))
    progress = ppo.Progress(0.5, None, iteration=1, global_step=12)
    metrics, _ = ppo.iterate(agent, ppo.make_optimizer(agent), pool, progress)
    assert seen == [(3.0, 0.5), 0.1] and (progress.iteration, progress.global_step) == (2, 24)
    assert progress.kl_coef == pytest.approx(0.5 * factor)
    names = "losses/reference_kl", "charts/kl_coef", "charts/ent_coef", "charts/learning_rate"
    assert [metrics[name] for name in names] == [2.2, 0.5, 0.1, agent.args.learning_rate]


def test_when_a_run_saves_and_what_it_logs(model_dir, tmp_path, monkeypatch):
    saves, save = [], ppo.save
    monkeypatch.setattr(
        ppo, "save", lambda *a, **state: saves.append(state["progress"]["iteration"]) or save(*a, **state)
    )
    ppo.main(make_args(model_dir(), env_id=SCRIPTED, total_timesteps=60, save_every=2, run_dir=str(tmp_path)))
    assert saves == [0, 2, 4, 5]
    replies = [message for episode in read_lines(tmp_path / "episodes.jsonl") for message in episode["messages"][2::2]]
    assert len(replies) == 60 and all(reply["logprob"] < 0 and "advantage" in reply for reply in replies)
    first = read_lines(tmp_path / "metrics.jsonl")[0]
    assert first["losses/explained_variance"] == 0 and first["losses/entropy"] > 0  # a new critic predicts 0
    assert np.all([reply["value"] == 0 for reply in replies[:12]])


@pytest.mark.parametrize(
    ("architecture", "given", "chosen"),
    [
        ("llama", {}, {"learning_rate": 1e-4, "history_turns": -1, "max_new_tokens": 64, "critic_warmup": 0}),
        ("t5", {}, {"learning_rate": 5e-4, "action_mode": "score", "ent_coef": 0.3}),
        ("t5", {"action_mode": "generate"}, {"ent_coef": 0}),
        ("t5", {"ent_coef": 0}, {}),
        ("t5", {"learning_rate": 0.0, "history_turns": 0, "critic_warmup": 1, "action_mode": "generate"}, {}),
    ],
)
def test_what_is_left_open_is_chosen_and_what_is_given_stays(model_dir, architecture, given, chosen):
    args = ppo.resolve(ppo.Args(model=model_dir(architecture), **given), Pool(SCRIPTED, {}, 1, 0))
    assert {name: getattr(args, name) for name in given | chosen} == given | chosen


def test_the_environment_and_the_adapter_fill_in_settings(model_dir, tmp_path):
    pool = Pool(SCRIPTED, {}, 1, 0)
    vars(pool.hosts[0].envs[0]).update(chat_template="{{ messages }}", history_turns=2, max_new_tokens=7)
    args = ppo.resolve(ppo.Args(model=model_dir(), init_adapter=str(tmp_path)), pool)
    assert (args.chat_template, args.history_turns, args.max_new_tokens) == ("{{ messages }}", 2, 7)
    assert args.critic_warmup == 3
