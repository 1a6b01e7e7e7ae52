"""The pool's episodes, figures, evaluation and replay."""

import json

import pytest

from envs import Pool, UsageError, contract, make
from tiny import TOY


def first_action(episodes):
    return [{"content": episode.actions[0]} for episode in episodes]


def test_episode_record():
    pool = Pool(f"{TOY}:Scripted", {"rewards": [0.5, 1], "actions": ["a", "a", "b"]}, 1, seed=0)
    for _ in range(2):
        pool.step([{"content": "a", "logprob": -0.7, "actions": pool.episodes[0].actions}])
    (episode,), figures = pool.report()
    reply = {"role": "assistant", "content": "a", "logprob": -0.7, "actions": ["a", "b"]}
    assert json.loads(json.dumps(episode.record())) == {
        "format_version": 1,
        "seed": 1,
        "reward": 1.5,
        "success": True,
        "terminated": True,
        "truncated": False,
        "messages": [
            {"role": "system", "content": "Play."},
            {"role": "user", "content": "game 1 turn 0"},
            reply | {"reward": 0.5},
            {"role": "user", "content": "game 1 turn 1"},
            reply | {"reward": 1.0},
            {"role": "user", "content": "game 1 turn 2"},
        ],
    }
    assert figures == {"success_rate": 1.0, "mean_return": 1.5, "mean_length": 2.0}


def test_figures_do_not_favour_the_short_episodes():
    pool = Pool(f"{TOY}:Coin", {}, 300, seed=0)
    shown, naive = [], []
    for _ in range(30):
        for _ in range(2):
            pool.step(first_action(pool.episodes))
        finished, figures = pool.report()
        shown.append(figures.get("success_rate"))
        naive += [sum(episode.success for episode in finished) / len(finished)] if finished else []
    assert naive[0] == 1.0 and shown[:9] == [None] * 9
    assert all(0.17 < rate < 0.33 for rate in shown[9:])


@pytest.mark.parametrize("size", [1, 7, 64])
def test_evaluation_plays_the_same_unseen_episodes_to_their_ends(size):
    pool, seeds = Pool(f"{TOY}:Coin", {}, size, seed=size), set()
    result = pool.evaluate(lambda episodes: seeds.update(e.seed for e in episodes) or first_action(episodes), 40)
    coin = make(f"{TOY}:Coin")
    wins = sum(coin.reset(seed=seed) and coin.wins for seed in seeds)
    assert seeds == set(range(10**9, 10**9 + 40)) and all(episode.seed < 10**9 for episode in pool.episodes)
    expected = {"success_rate": wins / 40, "mean_return": wins / 40, "mean_length": 20 - 19 * wins / 40}
    assert result == pytest.approx({"episodes": 40, **expected})


@pytest.mark.parametrize("env_id", ["FrozenLake-v1", "Blackjack-v1", "BabyAI-GoToLocal-v0"])
def test_replay_restores_episodes_in_progress(env_id, capsys):
    original, restored = Pool(env_id, {}, 4, seed=0), Pool(env_id, {}, 4, seed=9)
    for _ in range(7):
        original.step([{"content": episode.actions[1]} for episode in original.episodes])
    original.report()
    restored.load_state_dict(original.state_dict())
    for _ in range(70):
        assert original.step(first_action(original.episodes)) == restored.step(first_action(restored.episodes))
    assert original.report() == restored.report() and capsys.readouterr().err == ""


def test_an_episode_that_does_not_replay_is_reset_with_a_warning(capsys):
    pool = Pool(f"{TOY}:Unrepeatable", {}, 2, seed=0)
    pool.step(first_action(pool.episodes))
    pool.load_state_dict(pool.state_dict())
    assert [episode.replies for episode in pool.episodes] == [[], []]
    assert "2 episodes did not replay" in capsys.readouterr().err


def test_an_endless_episode_is_truncated(monkeypatch):
    monkeypatch.setattr(contract, "MAX_EPISODE_TURNS", 5)
    assert Pool(f"{TOY}:Scripted", {"rewards": [0] * 9}, 1, seed=0).evaluate(first_action, 1)["mean_length"] == 5


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("no info", r"reset returned .* Return \(observation, info\)"),
        ("observation", "observation is not a string but int"),
        ("nan", "reward is nan"),
        ("no reward", "reward is None"),
        ("old gym", "terminated, truncated"),
        ("action", "listed action is not a string"),
        ("action text", "Return a list of strings"),
    ],
)
def test_a_broken_contract_is_named(fault, message):
    with pytest.raises(UsageError, match=message):
        Pool(f"{TOY}:Broken", {"fault": fault}, 1, seed=0).step([{"content": "go"}])
