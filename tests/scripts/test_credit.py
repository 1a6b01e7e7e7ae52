"""Where rewards, values and advantages sit."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

import ppo_multiturn as ppo
from tiny import TOY, flatten, make_agent, plain_forward

numbers = st.floats(-5, 5)


def scripted(model, mode="score", trained=True, kind="Scripted", **kwargs):
    env = {"env_id": f"{TOY}:{kind}", "env_kwargs": json.dumps(kwargs)}
    return make_agent(model, trained, action_mode=mode, num_envs=1, max_new_tokens=3, **env)


def value_after(agent, messages):
    return plain_forward(agent, agent.prompter.turn(messages, []).context, (0,))[1].item()


@given(st.lists(st.tuples(numbers, numbers, numbers, st.booleans()), max_size=12), st.floats(0, 1), st.floats(0, 1))
def test_gae_equals_the_discounted_sum_of_td_errors(rows, gamma, gae_lambda):
    turns = [ppo.Turn((), reward=r, value=v, next_value=n, done=done) for r, v, n, done in rows]
    ppo.estimate_advantages(turns, gamma, gae_lambda)
    for start, turn in enumerate(turns):
        end = next((index for index in range(start, len(rows)) if rows[index][3]), len(rows))
        terms = [
            (gamma * gae_lambda) ** k * (r + gamma * n - v) for k, (r, v, n, _) in enumerate(rows[start : end + 1])
        ]
        assert turn.advantage == pytest.approx(sum(terms), abs=1e-9)
        assert turn.target == pytest.approx(sum(terms) + turn.value, abs=1e-9)


def test_the_worked_example_in_the_docs():
    rows = [(0, 0.4, 0.5, False), (0, 0.5, 0.8, False), (1, 0.8, 0, True)]
    turns = [ppo.Turn((), reward=r, value=v, next_value=n, done=done) for r, v, n, done in rows]
    ppo.estimate_advantages(turns, 0.9, 0.8)
    assert [(round(t.advantage, 3), round(t.target, 3)) for t in turns] == [(0.312, 0.712), (0.364, 0.864), (0.2, 1.0)]


@pytest.mark.parametrize("padding", [0, 200])
@pytest.mark.parametrize("mode", ["score", "generate"])
def test_returns_are_rewards_to_go_whatever_the_observation_length(model_dir, mode, padding):
    agent, pool = scripted(model_dir(), mode, trained=False, rewards=[1, -2, 4], padding=padding)
    (turns,) = ppo.collect(agent, pool, 6)
    ppo.estimate_advantages(turns, 1.0, 1.0)
    assert [turn.target for turn in turns] == [turn.advantage for turn in turns] == [3, 2, 4, 3, 2, 4]
    if mode == "generate":  # at least one reply was cut at the length cap
        assert any(not agent.prompter.has_ended(turn.candidates[0]) for turn in turns)


@pytest.mark.parametrize("architecture", ["llama", "t5"])
def test_value_does_not_depend_on_the_action(model_dir, architecture):
    agent, _ = scripted(model_dir(architecture), "generate")
    values = [agent([ppo.Turn((9, 8, 7), (action,))])[2].item() for action in [(5,), (6, 7, 8, 9)]]
    assert values[0] == pytest.approx(values[1], abs=1e-5)
    assert values[0] != pytest.approx(agent([ppo.Turn((9, 8, 6))])[2].item(), abs=1e-5)


@pytest.mark.parametrize("mode", ["score", "generate"])
@pytest.mark.parametrize("ending", ["terminated", "truncated", "both"])
def test_only_truncation_and_the_end_of_a_rollout_bootstrap(model_dir, ending, mode):
    agent, pool = scripted(model_dir(), mode, rewards=[0, 1], ending=ending)
    ((first, last, unfinished),) = ppo.collect(agent, pool, 3)
    (episode,), _ = pool.report()
    final_value = value_after(agent, episode.messages) if ending == "truncated" else 0.0
    assert first.next_value == last.value != 0
    assert last.next_value == pytest.approx(final_value, abs=1e-5)
    assert unfinished.next_value == pytest.approx(value_after(agent, pool.episodes[0].messages), abs=1e-5)
    ppo.estimate_advantages([first, last, unfinished], 0.9, 1.0)
    assert last.target == pytest.approx(1 + 0.9 * final_value, abs=1e-5)  # nothing leaks back from the next episode


def test_each_turn_is_one_real_step_with_the_actions_listed_then(model_dir):
    agent, pool = scripted(model_dir(), kind="Mutating", actions=["go", "wait"])
    turns = flatten(ppo.collect(agent, pool, 4))
    (episode,), _ = pool.report()
    listed = [[agent.prompter.reply_text(ids) for ids in turn.candidates] for turn in turns]
    assert listed[:3] == [reply["actions"] for reply in episode.replies]
    assert listed[:3] == [["go", "wait"], ["red 0", "blue 0"], ["red 1", "blue 1"]]
    assert pool.hosts[0].envs[0].heard == [own[turn.taken][0] for own, turn in zip(listed, turns, strict=True)]


def test_reward_scale_leaves_the_log_alone(model_dir):
    agent, pool = scripted(model_dir(), rewards=[2, 6])
    turns = flatten(ppo.collect(agent, pool, 2))
    before = agent.tokens_computed
    assert ppo.shape_rewards(agent, turns, 0.5, 0.0) is None
    assert [turn.reward for turn in turns] == [1, 3] and pool.report()[0][0].reward == 8
    assert agent.tokens_computed == before  # KL costs no pass when off
