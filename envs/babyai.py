"""Every BabyAI level of minigrid in words, made from the agent's own view and nothing else."""

import contextlib
import io
from typing import Any, ClassVar

import numpy as np
from minigrid.core.actions import Actions
from minigrid.core.constants import IDX_TO_COLOR, IDX_TO_OBJECT, STATE_TO_IDX
from minigrid.utils.baby_ai_bot import BabyAIBot

from envs.worded import Worded

DOOR_STATES = {index: state for state, index in STATE_TO_IDX.items()}


class BabyAI(Worded):
    """A reply that names no action waits and uses up a step. The wording is terse because every token costs time."""

    actions = ("left", "right", "forward", "pickup", "drop", "toggle")
    synonyms: ClassVar = {"pick": "pickup", "ahead": "forward", "straight": "forward", "open": "toggle"}

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[str, dict[str, Any]]:
        self.bot: Any = None
        self.advice, self.advised_turn = "", -1
        with contextlib.redirect_stdout(io.StringIO()):  # minigrid prints every layout that it rejects
            return super().reset(seed=seed, options=options)

    def describe(self, observation: dict[str, Any]) -> str:
        size = len(observation["image"])
        # Cells by (steps right, steps forward). The agent's own cell shows what it carries.
        view = {(x - size // 2, size - 1 - y): _name(*observation["image"][x, y]) for x, y in np.ndindex(size, size)}
        carried = view.pop((0, 0))
        nearest_first = sorted(view, key=lambda cell: abs(cell[0]) + cell[1])
        seen = [cell for cell in nearest_first if view[cell] not in ("unseen", "empty", "wall")]
        for right, forward in (0, 1), (-1, 0), (1, 0):
            ray = [(right * steps, forward * steps) for steps in range(1, size)]
            seen += [cell for cell in ray if view.get(cell) == "wall"][:1]
        things = ", ".join(f"{view[cell]} {_offset(*cell)}" for cell in seen) or "nothing"
        carrying = "" if carried == "empty" else f" You carry a {carried}."
        return f"Mission: {observation['mission']}.{carrying} You see {things}."

    def pass_turn(self) -> tuple[float, bool, bool]:
        self.observation, reward, terminated, truncated, _ = self.game.step(Actions.done)
        return float(reward), terminated, truncated

    def expert_action(self) -> str:
        if self.advised_turn != self.turns:
            # The bot keeps a plan and has to hear of every step; after a gap it plans afresh.
            follows = self.bot is not None and self.advised_turn == self.turns - 1 and self.last_action is not None
            self.bot = self.bot if follows else BabyAIBot(self.game)
            action = self.bot.replan(self.last_action if follows else None)
            self.advice, self.advised_turn = self.actions[action if action != Actions.done else 0], self.turns
        return self.advice


def _name(kind: int, colour: int, state: int) -> str:
    thing: str = IDX_TO_OBJECT[kind]
    if thing in ("unseen", "empty", "wall"):
        return thing
    return f"{DOOR_STATES[state] + ' ' if thing == 'door' else ''}{IDX_TO_COLOR[colour]} {thing}"


def _offset(right: int, forward: int) -> str:
    offsets = {"left": -right, "right": right, "forward": forward}
    return " ".join(f"{steps} {way}" for way, steps in offsets.items() if steps > 0)
