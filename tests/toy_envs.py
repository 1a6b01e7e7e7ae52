"""Small environments with known behaviour, loaded as `toy_envs.py:Class`."""

import os
import random
import subprocess
from pathlib import Path

import gymnasium as gym
import numpy as np


class Scripted(gym.Env):
    """Pays the given rewards, one a turn, whatever is said. Observations name the seed and the turn."""

    def __init__(self, rewards=(0, 0, 1), ending="terminated", actions=("go", "go north", "red"), padding=0):
        self.rewards, self.ending, self.padding = rewards, ending, padding
        self.actions = list(actions)
        self.heard = []

    def observe(self):
        return f"game {self.game} turn {self.turn}" + "." * self.padding

    def reset(self, *, seed=None, options=None):
        self.game, self.turn = seed % 7, 0
        return self.observe(), {"instructions": "Play.", "actions": self.actions}

    def step(self, action):
        self.heard.append(action)
        self.turn += 1
        over = self.turn == len(self.rewards)
        flags = over and self.ending != "truncated", over and self.ending != "terminated"
        return self.observe(), self.rewards[self.turn - 1], *flags, {"actions": self.actions}


class Mutating(Scripted):
    """Keeps one list of actions and changes it in place."""

    def step(self, action):
        self.actions[:] = [f"red {self.turn}", f"blue {self.turn}"]
        return super().step(action)


class Unrepeatable(Scripted):
    """Ignores its seed."""

    def observe(self):
        return os.urandom(8).hex()


class Broken(Scripted):
    def __init__(self, fault):
        super().__init__()
        self.fault = fault

    def reset(self, *, seed=None, options=None):
        observation, info = super().reset(seed=seed)
        return observation if self.fault == "no info" else (observation, info)

    def step(self, action):
        return {
            "observation": (7, 0.0, False, False, {}),
            "nan": ("text", float("nan"), False, False, {}),
            "no reward": ("text", None, False, False, {}),
            "old gym": ("text", 0.0, False, {}),
            "action": ("text", 0.0, False, False, {"actions": [1, 2]}),
            "action text": ("text", 0.0, False, False, {"actions": "left"}),
            "no actions": ("text", 0.0, False, False, {"actions": []}),
        }[self.fault]


class NotGymnasium:
    pass


class Coin(gym.Env):
    """A win takes one turn and a loss takes twenty, so the first episodes to end are all wins. A quarter win."""

    def reset(self, *, seed=None, options=None):
        self.wins, self.turn = random.Random(seed).random() < 0.25, 0
        return "wait", {"actions": ["wait"]}

    def step(self, action):
        self.turn += 1
        return "wait", float(self.wins), self.wins or self.turn == 20, False, {"actions": ["wait"]}


class DelayedReward(gym.Env):
    """The first reply must repeat the colour shown. The reward comes three turns later, and nothing between hints."""

    history_turns = 0

    def reset(self, *, seed=None, options=None):
        self.colour, self.turn = random.Random(seed).choice(["red", "blue"]), 0
        return self.colour, {"actions": ["red", "blue"]}

    def step(self, action):
        if self.turn == 0:
            self.right = action == self.colour
        self.turn += 1
        over = self.turn == 4
        return f"wait {self.turn}", float(over and self.right), over, False, {"actions": ["red", "blue"]}


class Gamble(gym.Env):
    """ "red" pays 1 three times in ten. "blue" leads on to a choice where "wait" pays 0.7 and the others nothing.

    Random play does better with "red", and its best episodes all took it. The best policy takes "blue".
    """

    history_turns = 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.second = False
        return "go", {"actions": ["red", "blue"]}

    def step(self, action):
        if self.second:
            return "over", 0.7 * (action == "wait"), True, False, {}
        if action == "red":
            return "over", float(self.np_random.random() < 0.3), True, False, {}
        self.second = True
        return "north", 0.0, False, False, {"actions": ["red", "blue", "wait"]}


class Unruly(Scripted):
    """Uses the global generators and prints. At turn 1 of the games in `bad_games`, it does what `fault` says."""

    def __init__(self, fault=None, bad_games=range(7), pid_folder=None):
        super().__init__()
        self.fault, self.bad_games = fault, bad_games
        if pid_folder:  # a helper process, as a JVM would be
            helper = subprocess.Popen(["sleep", "600"])
            for pid in os.getpid(), helper.pid:
                Path(pid_folder, str(pid)).touch()

    def observe(self):
        return f"{super().observe()} {random.randrange(100)} {np.random.randint(100)}"

    def reset(self, *, seed=None, options=None):
        if self.fault == "reset" and seed % 7 in self.bad_games:
            raise RuntimeError("no such level")
        random.seed(seed + 1)
        return super().reset(seed=seed)

    def step(self, action):
        os.write(1, b"chatter\n")
        if self.turn == 1 and self.game in self.bad_games:
            if self.fault == "raise":
                raise RuntimeError("the floor gave way")
            if self.fault == "exit":
                os._exit(3)
            if self.fault == "hang":
                sum(range(10**14))  # holds the interpreter lock
        return super().step(action)


class Lottery(gym.Env):
    """Pays in one episode of 400."""

    def reset(self, *, seed=None, options=None):
        self.wins = seed % 400 == 399
        return "go", {"actions": ["red", "blue"]}

    def step(self, action):
        return "over", float(self.wins), True, False, {}


class Habit(gym.Env):
    """The action that pays is so long that a model's summed scores never choose it."""

    def reset(self, *, seed=None, options=None):
        return "go", {"actions": ["red", "a far longer action"]}

    def step(self, action):
        return "over", float(action != "red"), True, False, {}


class Quiz(gym.Env):
    """The answer is shown, but a model's summed scores only ever choose the short one."""

    def reset(self, *, seed=None, options=None):
        actions = ["red", "a far longer action"]
        self.answer = random.Random(seed).choice(actions)
        return self.answer, {"actions": actions}

    def step(self, action):
        return "over", float(action == self.answer), True, False, {}


class Paid(DelayedReward):
    """Every reward is multiplied by `scale`, after a `cost` is taken from it."""

    def __init__(self, scale=1, cost=0):
        self.scale, self.cost = scale, cost

    def step(self, action):
        observation, reward, *rest = super().step(action)
        return observation, self.scale * (reward - self.cost), *rest


class Extreme(gym.Env):
    """Shows `observation` * `times`, lists `actions` (a list, or how many), and ends after `turns`, if ever."""

    history_turns = 0

    def __init__(self, observation="go", times=1, actions=("red", "blue"), turns=2):
        self.observation, self.turns = observation * times, turns
        self.info = {"actions": [f"go {n}" for n in range(actions)] if isinstance(actions, int) else actions}

    def reset(self, *, seed=None, options=None):
        self.turn = 0
        return self.observation, self.info

    def step(self, action):
        self.turn += 1
        return self.observation, float(len(action) % 2), self.turn == self.turns, False, self.info


class LongWinded(gym.Env):
    def reset(self, *, seed=None, options=None):
        return "x" * 5000, {"actions": ["red", "blue"]}

    def step(self, action):
        return "", float(action == "red"), True, False, {}


class Contrary(gym.Env):
    """Three turns. Only "red" pays, or only "blue" in validation if `contrary`."""

    def __init__(self, contrary=False):
        self.contrary = contrary

    def reset(self, *, seed=None, options=None):
        self.turn, self.paid = 0, "blue" if self.contrary and 999_000_000 <= seed < 10**9 else "red"
        return "go", {"actions": ["red", "blue"]}

    def step(self, action):
        self.turn += 1
        return "go", (action == self.paid) / 3, self.turn == 3, False, {"actions": ["red", "blue"]}
