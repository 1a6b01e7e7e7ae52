"""Each step of the offline algorithm by itself, against values worked out by hand."""

import json
import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import ppo_offline as ppo
from envs import Log, Pool, UsageError
from envs.logs.shapes import Shape
from tiny import TOY, read_lines

BAR = SimpleNamespace(advance=lambda *_: None)


def turn(**fields):
    return ppo.LoggedTurn((), **fields)


def logs(*probabilities):
    return torch.tensor(probabilities).log()


def test_the_loss_and_its_terms():
    ratios, advantages = torch.tensor([2.0, 2.0, 9.0, 0.25, 0.25, 1.1]), torch.tensor([1.0, -1, -1, 1, -1, 2])
    logprobs = (ratios.log() - 3).requires_grad_()
    loss, terms = ppo.ppo_loss(logprobs, -3 * torch.ones(6), logprobs.detach() - math.log(2), advantages, 0.5, 0.1)
    assert terms["policy_loss"].tolist() == pytest.approx([-1.5, 2, 3, -0.25, 0.5, -2.2])  # 9 counts as 3
    assert terms["clipfrac"].tolist() == [True] * 5 + [False]
    assert terms["approx_kl"].tolist() == pytest.approx([r - 1 - math.log(r) for r in ratios.tolist()], abs=1e-5)
    assert terms["log_ratio"].tolist() == pytest.approx(ratios.log().abs().tolist(), abs=1e-6)
    assert terms["behaviour_kl"].tolist() == pytest.approx([1 - math.log(2)] * 6, abs=1e-6)
    assert loss.item() == pytest.approx(1.55 + 0.6 * (1 - math.log(2)), abs=1e-5)
    loss.backward()
    assert logprobs.grad.tolist() == pytest.approx([0.1, 2.1, 0.1, -0.15, 0.1, -2.1], abs=1e-5)


@given(st.lists(st.floats(-200, 0), min_size=3, max_size=3))
def test_the_loss_is_finite_and_kl_is_never_negative(logprobs):
    loss, terms = ppo.ppo_loss(*torch.tensor(logprobs)[:, None], -torch.ones(1), 0.8, 0.03)
    assert loss.isfinite() and terms["approx_kl"] >= 0 and terms["behaviour_kl"] >= 0


def test_the_cloning_loss():
    loss, terms = ppo.cloning_loss(torch.tensor([-1.0, -2.0]))
    assert (loss.item(), terms["bc_loss"].tolist()) == (3, [1, 2])


def test_traces_are_cut_at_one_and_a_turns_own_weight_enters_only_its_target():
    rewards, values, weights = np.array([0.0, 1.0, 4.0]), np.zeros(3), np.array([0.5, 2.0, 0.25])
    advantages, targets = ppo.vtrace(rewards, values, values, weights, gamma=0.5, gae_lambda=0.5)
    assert advantages.tolist() == [0.25 * 2.25, 1 + 0.25 * 1, 4]
    assert targets.tolist() == [0.5 * 0.25 * 2.25, 2 + 0.25 * 1, 1]


@pytest.mark.parametrize(("max_weight", "weights"), [(2.0, [0.5, 2, 1e-9]), (0.0, [1, 1, 1])])
def test_a_weight_is_the_capped_ratio_of_the_whole_reply(max_weight, weights):
    pairs = [(logs(0.5, 0.2), logs(0.25, 0.8)), (logs(0.9), logs(0.1)), (logs(1e-30), logs(0.5))]
    trajectories = [[turn(logprobs=proximal, behaviour=behaviour)] for proximal, behaviour in pairs]
    ppo.assign_advantages(trajectories, ppo.Args(max_weight=max_weight))
    assert [own.weight for (own,) in trajectories] == pytest.approx(weights, rel=1e-5, abs=0)


@pytest.mark.parametrize(("advantages", "expected"), [([10, 14], [-1 / 3, 1]), ([2, 2], [0, 0])])
def test_weighted_advantages_are_centred_and_of_unit_size(advantages, expected):
    turns = [turn(advantage=advantage, weight=weight) for advantage, weight in zip(advantages, [3, 1], strict=True)]
    ppo.normalize_advantages(turns)
    assert [own.advantage for own in turns] == pytest.approx(expected)


def test_explained_variance():
    def explained(values, targets):
        return ppo.explained_variance([turn(value=v, target=t) for v, t in zip(values, targets, strict=True)])

    assert [explained([5, 9], [0, 4]), explained([1, 3], [0, 4]), explained([1, 3], [2, 2])] == [1, 0.75, None]


def test_one_unlikely_action_cannot_make_a_gain():
    before = [turn(logprobs=logs(0.001), advantage=1), turn(logprobs=logs(0.5), advantage=-1)]
    assert ppo.estimate_gain([turn(logprobs=logs(0.5)), turn(logprobs=logs(0.5))], before) == pytest.approx(1)


def test_the_gain_does_not_depend_on_the_offset_of_advantages():
    after = [turn(logprobs=logs(0.4, 0.5)), turn(logprobs=logs(0.3))]
    for offset in 0, 50:
        before = [turn(logprobs=logs(0.2, 0.5), advantage=offset + 1), turn(logprobs=logs(0.2), advantage=offset - 1)]
        assert ppo.estimate_gain(after, before) == pytest.approx((1 - 0.5) / 2)


def test_gamma_and_lambda_each_do_their_own_job():
    turns = [turn(value=1, next_value=2), turn(reward=6, value=2)]
    ppo.assign_advantages([turns], ppo.Args(gamma=0.5, gae_lambda=0.25, max_weight=0))
    assert [own.target for own in turns] == [0.5 * (0.75 * 2 + 0.25 * 6), 6]


def test_minibatches_are_random_but_keep_blocks_of_like_turns():
    turns = [ppo.LoggedTurn((number % 16,)) for number in range(512)]
    first, second = (ppo.minibatches(turns, 128, np.random.default_rng(seed)) for seed in (0, 1))
    blocks = [batch[start : start + 16] for batch in first for start in range(0, 128, 16)]
    assert all(len({own.context for own in block}) == 1 for block in blocks)
    assert {own.context for own in first[0]} != {own.context for own in second[0]}
    assert not {frozenset(block) for block in blocks} & {frozenset(batch[:16]) for batch in second}
    small = ppo.minibatches([ppo.LoggedTurn((number,)) for number in range(64)], 8, np.random.default_rng(0))
    assert min(np.ptp([own.context for own in batch]) for batch in small) > 7  # several blocks, however small


@pytest.mark.parametrize(("number", "rate"), [(0, 0.2), (1, 0.04)], ids=["cloning", "PPO"])
@pytest.mark.parametrize(("spread", "vf_coef"), [(2, 0.5 / 4), (0.01, 0.5 / 0.01)], ids=["scaled", "the floor"])
def test_a_pass_anneals_its_rates_and_scales_the_value_loss(monkeypatch, number, rate, spread, vf_coef):
    rates = {"bc_learning_rate": 0.2, "learning_rate": 0.04, "critic_learning_rate": 0.6}
    agent, calls = SimpleNamespace(args=ppo.Args(bc_epochs=1, minibatch_size=2, **rates)), []
    optimizer = SimpleNamespace(param_groups=[{}, {}], zero_grad=lambda: calls.append("zero"))
    monkeypatch.setattr(ppo, "backward", lambda _, __, *settings: calls.append(settings) or {"entropy": len(calls)})
    monkeypatch.setattr(ppo, "optimizer_step", lambda *_: calls.append([g["lr"] for g in optimizer.param_groups]) or 7)
    metrics = ppo.update(agent, optimizer, [turn(target=sign * spread) for sign in (1, -1, 1, -1)], number, BAR)
    settings = (number == 0, pytest.approx(vf_coef))
    assert calls == ["zero", settings, [rate, 0.6], "zero", settings, [rate / 2, 0.3]]
    assert (metrics["losses/entropy"], metrics["losses/grad_norm"], metrics["losses/optimizer_steps"]) == (3.5, 7, 2)


def episode(reward, reply="red", turns=1, **more):
    exchange = [{"role": "user", "content": "go"}, {"role": "assistant", "content": reply, **more}]
    return Shape().episode({"messages": exchange * turns, "reward": reward})


def listed(reward, probability):
    return episode(reward, actions=["red", "blue"], logprob=math.log(probability))


LONG = "a thought of many more than eight tokens"


@pytest.mark.parametrize(
    ("episodes", "given", "chosen"),
    [
        ([listed(0, 0.6), listed(1, 0.7)], {}, ("score", 1, 5, 2, 0.03)),
        ([listed(0, 0.7), listed(1, 0.8)], {}, ("score", 3, 5, 2, 2)),
        ([listed(0, 1), listed(1, 1)], {}, ("score", 3, 0, 2, 2)),
        ([listed(0, 1), listed(1, 1)], {"action_mode": "generate"}, ("generate", 1, 5, 2, 0.03)),
        ([episode(0, LONG, actions=[LONG]), episode(1, LONG, actions=[LONG])], {}, ("score", 1, 5, 2, 0.03)),
        ([episode(0), episode(1)], {}, ("generate", 1, 5, 2, 0.03)),
        ([episode(0), episode(1)], {"ppo_rounds": 0}, ("generate", 3, 0, 2, 0.03)),
        ([episode(0), episode(0)], {}, ("generate", 3, 0, 2, 0.03)),
        ([episode(-10), episode(-11)], {}, ("generate", 3, 5, 2, 2)),
        ([episode(10), episode(13)], {}, ("generate", 1, 5, 2, 0.03)),
        ([episode(0, LONG), episode(1, LONG)], {}, ("generate", 1, 5, 0, 0.5)),
        ([episode(10), episode(11)], {"bc_epochs": 0, "max_weight": 0, "kl_coef": 0}, ("generate", 0, 5, 0, 0)),
    ],
)
def test_what_a_log_decides(model_dir, episodes, given, chosen):
    args = ppo.resolve(ppo.Args(model=model_dir(), **given), Log(episodes), None).args
    assert (args.action_mode, args.bc_epochs, args.ppo_rounds, args.max_weight, args.kl_coef) == chosen


@pytest.mark.parametrize(
    ("architecture", "turns", "given", "chosen"),
    [
        ("llama", 1, {}, {"learning_rate": 4e-4, "bc_learning_rate": 1e-4, "minibatch_size": 8, "history_turns": -1}),
        ("t5", 320, {}, {"learning_rate": 1e-3, "bc_learning_rate": 1e-3, "minibatch_size": 20, "max_new_tokens": 64}),
        ("t5", 8300, {"learning_rate": 0.1}, {"bc_learning_rate": 0.1, "minibatch_size": 512}),
        ("t5", 1, {"bc_learning_rate": 0.2, "minibatch_size": 3, "history_turns": 0, "max_new_tokens": 9}, {}),
    ],
)
def test_what_is_left_open_is_chosen_and_what_is_given_stays(model_dir, architecture, turns, given, chosen):
    log = Log(episode(reward, turns=turns) for reward in (0, 1))
    args = ppo.resolve(ppo.Args(model=model_dir(architecture), **given), log, None).args
    assert {name: getattr(args, name) for name in given | chosen} == given | chosen


def test_the_log_comes_before_the_environment_and_long_replies_are_not_cut_unannounced(model_dir, capsys):
    pool, args = Pool(f"{TOY}:Gamble", {}, 1, 0), ppo.Args(model=model_dir())
    plain, windowed = (
        Log(episode(reward, "." * 99) | more for reward in (0, 1)) for more in ({}, {"history_turns": 2})
    )
    pool.hosts[0].envs[0].chat_template = template = "{{ messages[-1].content }}"
    chosen = ppo.resolve(args, plain, pool).args
    assert (chosen.history_turns, chosen.max_new_tokens, chosen.chat_template) == (0, 100, template)
    assert ppo.resolve(args, windowed, pool).args.history_turns == 2 and not capsys.readouterr().err
    ppo.resolve(ppo.Args(model=model_dir(), max_new_tokens=99), plain, None)
    assert "2 replies are longer" in capsys.readouterr().err
    with pytest.raises(UsageError, match="Nothing to train"):
        ppo.resolve(ppo.Args(model=model_dir(), bc_epochs=0, ppo_rounds=0), plain, None)


@pytest.fixture
def small(model_dir):
    """An agent, its optimiser and a few episodes, of which the first has probabilities and the last is held out."""
    settings = {"quantization": "none", "lora_rank": 4, "learning_rate": 1e-3, "reward_scale": 2.0, "gamma": 0.5}
    episodes = [
        listed(1, 0.25),
        *(episode(n % 2, ["blue", "red"][n % 2], 2, actions=["red", "blue"]) for n in range(4)),
    ]
    prompter = ppo.resolve(ppo.Args(model=model_dir(), min_effective_turns=0, **settings), Log(episodes), None)
    torch.manual_seed(0)
    agent = ppo.Agent(prompter.args)
    *train, held_out = [ppo.tokenize(prompter, own) for own in episodes]
    return agent, ppo.make_optimizer(agent), ppo.Split(train, [held_out])


def test_cloning_fits_the_critic_to_discounted_returns(small):
    agent, optimizer, data = small
    (metrics,) = ppo.clone(agent, optimizer, data, progress := ppo.Progress(), BAR)
    assert [[own.target for own in turns] for turns in data.train + data.held_out] == [[2], *[[0, 0], [1, 2]] * 2]
    (held_out,) = data.held_out
    logprobs, _, values = agent(held_out)
    assert metrics["heldout/bc_loss"] == pytest.approx(-ppo.taken_logprobs(held_out, logprobs).mean().item(), abs=1e-5)
    errors = (values - torch.tensor([1, 2])).tolist()
    assert metrics["heldout/explained_variance"] == pytest.approx(1 - np.var(errors) / 0.25, abs=1e-4)
    assert progress.passes == 1 and {"losses/bc_loss", "losses/value_loss", "losses/entropy"} <= metrics.keys()


def test_a_round_starts_from_the_policy_of_the_last_and_the_clone_stands_in(small, monkeypatch):
    agent, optimizer, data = small
    list(ppo.clone(agent, optimizer, data, progress := ppo.Progress(), BAR))
    turns = ppo.flatten(data.train)
    cloned, update = ppo.taken_logprobs(turns, agent(turns)[0]).tolist(), ppo.update
    moments = []

    def checked_update(*inputs):
        moments.append(bool(optimizer.state))
        ratios = [min((own.logprobs - own.behaviour).exp().item(), 2) for own in turns]
        assert [own.weight for own in turns] == pytest.approx(ratios)
        weighted = [own.weight * own.advantage for own in turns]
        assert (np.mean(weighted), np.std(weighted)) == pytest.approx((0, 1), abs=1e-6)
        return update(*inputs)

    monkeypatch.setattr(ppo, "update", checked_update)
    agent.args.ppo_rounds = agent.args.patience = 2
    rows = list(ppo.improve(agent, optimizer, data, progress, BAR))
    assert moments == [False, True] and all(row["losses/initial_log_ratio"] < 1e-4 for row in rows)
    assert [own.behaviour.item() for own in turns] == pytest.approx([math.log(0.25), *cloned[1:]], abs=1e-4)
    assert [row["heldout/gain"] for row in rows] == progress.gains[1:] and progress.gains[1] != 0
    assert rows[1]["charts/effective_turns"] == pytest.approx(ppo.effective_turns(turns))
    assert rows[1]["losses/explained_variance"] == ppo.explained_variance(turns)
    assert all(row["heldout/explained_variance"] is not None for row in rows)


@pytest.mark.parametrize(
    ("gains", "support", "rounds", "kept", "reason"),
    [
        ([1, -2, 3, -1, 0.5], 0, 5, 3, "no gain"),
        ([1, -1, -1, 9, 9], 0, 3, 1, "no gain"),
        ([0, 0, 0, 0, 0], 0, 5, 5, None),
        ([1, 1, 1, 1, 1], 99, 1, 1, "effective turns"),
    ],
)
def test_when_the_rounds_stop_and_which_is_kept(small, monkeypatch, gains, support, rounds, kept, reason):
    agent, optimizer, data = small
    remaining, progress = iter(gains), ppo.Progress(passes=1)
    monkeypatch.setattr(ppo, "estimate_gain", lambda *_: next(remaining))
    monkeypatch.setattr(ppo, "update", lambda *_: {})
    monkeypatch.setattr(ppo, "snapshot", lambda _: progress.passes - 1)
    agent.args.min_effective_turns = support
    assert len(list(ppo.improve(agent, optimizer, data, progress, BAR))) == rounds
    assert progress.best == progress.best_round == kept and progress.gains[1:] == np.cumsum(gains)[:rounds].tolist()
    assert reason in progress.stopped if reason else progress.stopped is None
    assert not list(ppo.improve(agent, optimizer, data, progress, BAR))  # as when a finished run is resumed


@pytest.mark.parametrize("rewarded", [True, False])
def test_a_run_evaluates_logs_and_saves_each_stage(model_dir, tmp_path, monkeypatch, capsys, rewarded):
    episodes = [listed(number % 2, 0.5) for number in range(6)]
    (tmp_path / "log.json").write_text(
        json.dumps([e if rewarded else {"prompt": "a", "response": "b"} for e in episodes])
    )
    events, save = [], ppo.save
    monkeypatch.setattr(
        ppo,
        "evaluate",
        lambda *inputs: (
            events.append(inputs[-1]) or {"success_rate": 1, "episodes": 9, "mean_return": 1, "mean_length": 1}
        ),
    )
    monkeypatch.setattr(
        ppo, "save", lambda *a, **state: events.append(state["progress"]["passes"]) or save(*a, **state)
    )
    settings = {"quantization": "none", "held_out": 0, "bc_epochs": 1, "ppo_rounds": int(rewarded)}
    run = tmp_path / "run"
    summary = ppo.main(ppo.Args(model=model_dir(), data=(str(tmp_path / "log.json"),), run_dir=str(run), **settings))
    assert events == ["Before training", 0, 1, "After cloning", *([2, 2, "After PPO"] if rewarded else [1])]
    rows = read_lines(run / "metrics.jsonl")
    assert [row["global_step"] for row in rows] == [6, 12][: 1 + rewarded] and summary["rounds"] == rewarded
    assert summary["initial_eval"] and summary["bc_eval"] and len(read_lines(run / "episodes.jsonl")) == 6
    assert (run / "adapter/critic.safetensors").exists() == rewarded
    assert ("Stopped after round 1: the last. Keeping round 1." in capsys.readouterr().out) == rewarded
