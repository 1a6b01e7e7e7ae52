"""The built-in environments, checked against the games that they describe."""

import json
import random
import re
import subprocess
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import envs

BABYAI_LEVELS = [name for name in gym.registry if name.startswith("BabyAI-")]
GAMES = ["Blackjack-v1", "FrozenLake-v1", "FrozenLake8x8-v1", "Taxi-v4", "BabyAI-GoToLocal-v0"]


def play_expert(env, seed, slip=0.0):
    rng, (_, info) = random.Random(seed), env.reset(seed=seed)
    while True:
        advice = env.expert_action()
        assert advice == env.expert_action() and advice in info["actions"]
        _, _, terminated, truncated, info = env.step(rng.choice(info["actions"]) if rng.random() < slip else advice)
        if terminated or truncated:
            return info["success"]


def test_envs_never_imports_torch():
    code = "import sys, envs; envs.make('BabyAI-GoToLocal-v0').reset(); print('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "False\n"


@pytest.mark.parametrize(
    ("reply", "action"),
    [
        ("go", "go"),
        (" **GO North!**\n", "go north"),
        ("I will go, then hit", "go"),
        ("Thought: I could hit.\nAction: go north", "go north"),
        ("Thought: hit?\n**Action**: go", "go"),
        ("Thought: hit. Action: dance", None),
        ("white gophers", None),
        ("", None),
    ],
)
def test_match_action(reply, action):
    assert envs.match_action(reply, ["go", "go north", "hit"]) == action


@given(low=st.integers(0, 50), span=st.integers(0, 40), seed=st.integers(0, 2**31))
def test_guess_number_hints_are_true_and_bisection_wins(low, span, seed):
    env = envs.make("GuessNumber-v0", low=low, high=low + span, tries=(span + 1).bit_length()).unwrapped
    assert play_expert(env, seed)
    for guess in low, low + span:
        assert env.reset(seed=seed)[1]["actions"] == [str(number) for number in range(low, low + span + 1)]
        hint, reward, *_ = env.step(f"Thought: not 999. Action: I say {guess}.")
        expected = "Correct." if guess == env.secret else f"{guess} is too {'low' if guess < env.secret else 'high'}."
        assert (hint, reward) == (expected, guess == env.secret)


def test_guess_number_charges_a_try_for_no_guess():
    env = envs.make("GuessNumber-v0")
    env.reset(seed=0)
    steps = [env.step(reply) for reply in ("hello", "0", "", "9" * 5000)]
    assert [(reward, terminated) for _, reward, terminated, *_ in steps] == [(0, False)] * 3 + [(0, True)]
    assert all(info["invalid"] and not info["success"] and len(info["actions"]) == 9 for *_, info in steps)


@pytest.mark.parametrize("env_id", GAMES)
def test_words_leave_the_game_unchanged(env_id):
    env, game, rng = envs.make(env_id), gym.make(env_id), random.Random(0)
    states = {}
    for seed in range(12):
        _, info = env.reset(seed=seed)
        game.reset(seed=seed)
        terminated = truncated = False
        while not (terminated or truncated):
            choice = rng.randrange(len(info["actions"]))
            text, *outcome, info = env.step(f"I choose {info['actions'][choice].upper()}.")
            state, reward, terminated, truncated, _ = game.step(choice)
            assert outcome == [reward, terminated, truncated] and not info["invalid"]
            assert info["success"] == (terminated and reward > 0)
            if "BabyAI" not in env_id:
                assert states.setdefault(text, state) == state  # the words lose nothing


def test_descriptions():
    assert envs.make("Blackjack-v1").describe((18, 1, 1)) == (
        "The dealer shows an ace. You have 18 with an ace counted as 11."
    )
    lake = envs.make("FrozenLake-v1", is_slippery=False)
    assert lake.describe(4) == "You are at row 2, column 1 (ice). To the left: edge, down: ice, right: hole, up: ice."
    assert "row 4, column 4" in lake.instructions and "slip" not in lake.instructions
    assert "slip" in envs.make("FrozenLake-v1").instructions
    taxi = envs.make("Taxi-v4")
    assert taxi.describe(taxi.inner.encode(0, 1, 0, 3)) == (
        "The taxi is at row 1, column 2. Walls: north, east. "
        "The passenger is 1 west. The destination is 4 south 2 east."
    )


@pytest.mark.parametrize(
    ("env_id", "turns", "reward", "terminated"),
    [
        ("Blackjack-v1", 1, -1, True),
        ("FrozenLake-v1", 100, 0, False),
        ("Taxi-v4", 200, -1, False),
        (GAMES[4], 64, 0, False),
    ],
)
def test_rule_for_a_reply_that_names_no_action(env_id, turns, reward, terminated):
    env = envs.make(env_id)
    first, start = env.reset(seed=3)
    steps = [env.step("hmm") for _ in range(turns)]
    assert all(text.endswith(first) and paid == reward and info["invalid"] for text, paid, _, _, info in steps)
    assert all(action in steps[0][0] for action in start["actions"])
    assert [step[2:4] for step in steps] == [(False, False)] * (turns - 1) + [(terminated, not terminated)]


@pytest.mark.parametrize("env_id", ["BabyAI-PickupLoc-v0", "BabyAI-UnlockLocalDist-v0", "BabyAI-GoTo-v0"])
def test_babyai_tells_exactly_what_is_visible(env_id):
    """Rebuild the description from the world grid, which the wording never reads."""
    env = envs.make(env_id)
    world, carried = env.inner, 0
    for seed in range(4):
        text, _ = env.reset(seed=seed)
        for _ in range(25):
            _, visible = world.gen_obs_grid()
            things, walls = set(), set()
            for x, y in np.ndindex(world.width, world.height):
                cell, in_view = world.grid.get(x, y), world.relative_coords(x, y)
                if cell and in_view and visible[in_view] and (x, y) != tuple(world.agent_pos):
                    offset = np.array([x, y]) - world.agent_pos
                    right, forward = offset @ world.right_vec, offset @ world.dir_vec
                    place = f"{'right' if right > 0 else 'left'} {abs(right)} " * bool(right)
                    place = (place + f"forward {forward}" * bool(forward)).strip()
                    if cell.type == "wall":
                        walls |= {f"wall {place}"} if right == 0 or forward == 0 else set()
                    elif cell.type == "door":
                        state = "open" if cell.is_open else "locked" if cell.is_locked else "closed"
                        things.add(f"{state} {cell.color} door {place}")
                    else:
                        things.add(f"{cell.color} {cell.type} {place}")
            nearest = {wall.split()[1]: wall for wall in sorted(walls, reverse=True)}
            told = set(re.search(r"You see (.*?)\.", text)[1].split(", ")) - {"nothing"}
            assert told == things | set(nearest.values()) and world.mission in text
            assert ("You carry" in text) == bool(world.carrying)
            if world.carrying:
                carried += 1
                assert f"You carry a {world.carrying.color} {world.carrying.type}." in text
            text, _, terminated, truncated, _ = env.step(env.expert_action())
            if terminated or truncated:
                break
    assert carried or "Unlock" not in env_id


@pytest.mark.parametrize("env_id", BABYAI_LEVELS)
def test_babyai_expert_wins_every_level_in_silence(env_id, capsys):
    assert play_expert(envs.make(env_id), seed=1)
    assert capsys.readouterr().out == ""


@pytest.mark.parametrize("env_id", ["BabyAI-GoToLocal-v0", "BabyAI-PutNextLocal-v0", "BabyAI-UnlockLocalDist-v0"])
def test_babyai_expert_recovers_from_other_peoples_moves(env_id):
    env = envs.make(env_id)
    assert sum(play_expert(env, seed, slip=0.3) for seed in range(20)) >= 17


def test_loader_forms(tmp_path, monkeypatch):
    (tmp_path / "my_helper.py").write_text("WORD = 'hello'")
    (tmp_path / "my_games.py").write_text(
        "import gymnasium as gym, my_helper\n"
        "class Game(gym.Env):\n"
        "    def __init__(self, times=1): self.times = times\n"
        "    def reset(self, *, seed=None, options=None): return my_helper.WORD * self.times, {}\n"
        "if __name__ == 'my_games': gym.register('Mine-v0', Game)\n"
    )
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    assert envs.make("my_games:Mine-v0").reset()[0] == "hello"
    assert envs.make("my_games.py:Game", times=2).reset()[0] == "hellohello"
    assert "Which way to go to" in envs.make("minigrid:BabyAI-GoToObj-v0").reset()[0]


@given(st.dictionaries(st.text(), st.integers() | st.text()))
def test_kwargs_round_trip(kwargs):
    assert envs.parse_kwargs(json.dumps(kwargs)) == kwargs


def test_the_example_in_the_docs_keeps_the_contract(tmp_path):
    page = (Path(__file__).parents[2] / "docs/environments.md").read_text(encoding="utf-8")
    (tmp_path / "doors.py").write_text(page.split("```python")[1].split("```")[0])
    pool = envs.Pool(f"{tmp_path}/doors.py:Doors", {}, 2, seed=0)
    result = pool.evaluate(lambda episodes: [{"content": episode.messages[-1]["content"]} for episode in episodes], 9)
    assert result["success_rate"] == 1
