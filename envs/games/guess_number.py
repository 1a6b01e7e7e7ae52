"""Guess a number from hints: the smallest task that needs its history."""

import re
from typing import Any

import gymnasium as gym

from envs.parsing import action_part


class GuessNumber(gym.Env[str, str]):
    """Pays 1 for the right number. A reply's first number is its guess; one with none in range wastes a try."""

    max_new_tokens = 4

    def __init__(self, low: int = 1, high: int = 9, tries: int = 4) -> None:
        if not all(isinstance(value, int) for value in (low, high, tries)) or not 0 <= low <= high or tries < 1:
            raise ValueError("low, high and tries must be whole numbers with 0 <= low <= high and tries >= 1")
        self.low, self.high, self.tries = low, high, tries
        self.actions = [str(number) for number in range(low, high + 1)]

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[str, dict[str, Any]]:
        super().reset(seed=seed)
        self.secret = int(self.np_random.integers(self.low, self.high + 1))
        self.tries_left = self.tries
        self.at_least, self.at_most = self.low, self.high  # what the hints have shown, for the expert
        instructions = f"Guess my number from {self.low} to {self.high} in {self.tries} tries. Reply with a number."
        return "Your guess?", {"instructions": instructions, "actions": self.actions}

    def step(self, action: str) -> tuple[str, float, bool, bool, dict[str, Any]]:
        self.tries_left -= 1
        number = re.search(r"[0-9]+", action_part(action))
        guess = int(number[0]) if number and number[0] in self.actions else None
        if guess is None:
            hint = f"Say a number from {self.low} to {self.high}."
        elif guess < self.secret:
            hint, self.at_least = f"{guess} is too low.", max(self.at_least, guess + 1)
        elif guess > self.secret:
            hint, self.at_most = f"{guess} is too high.", min(self.at_most, guess - 1)
        else:
            hint = "Correct."
        won = guess == self.secret
        info = {"actions": self.actions, "invalid": guess is None, "success": won}
        return hint, float(won), won or self.tries_left == 0, False, info

    def expert_action(self) -> str:
        return str((self.at_least + self.at_most) // 2)
