"""Every BabyAI level of minigrid in words, made from the agent's own view and nothing else."""

import contextlib
import io
import re
from typing import Any

import gymnasium as gym
import numpy as np
from minigrid.core.actions import Actions
from minigrid.core.constants import IDX_TO_COLOR, IDX_TO_OBJECT, STATE_TO_IDX
from minigrid.envs.babyai.core.verifier import PutNextInstr
from minigrid.utils.baby_ai_bot import BabyAIBot, DisappearedBoxError, GoNextToSubgoal

from envs.games.worded import Worded

DOOR_STATES = {index: state for state, index in STATE_TO_IDX.items()}
BOT_GIVES_UP = (AssertionError, DisappearedBoxError, IndexError)  # the last: it says "done", a seventh action

# In the order of minigrid's actions.
TERSE_ACTIONS = ("left", "right", "forward", "pickup", "drop", "toggle")
SENTENCE_ACTIONS = ("turn left", "turn right", "go forward", "pick up", "drop", "toggle")
SYNONYM_ACTIONS = ("rotate left", "rotate right", "move ahead", "take", "release", "switch")
ALSO_UNDERSTOOD = {"pick": 3, "ahead": 2, "straight": 2, "open": 5} | {name: n for n, name in enumerate(TERSE_ACTIONS)}
# GLAM's, so that the test is the same.
INVENTED = {"key": "dax", "ball": "xolo", "box": "afze"}
INVENTED |= {"red": "faze", "green": "jatu", "blue": "croh", "purple": "vurst", "yellow": "gakul", "grey": "sil"}


class BabyAI(Worded):
    """A reply that names no action waits and uses up a step.

    Args:
        wording: "terse", because every token costs time, or "sentences", with the mission first
        invented_words: objects and colours have names that mean nothing
        action_synonyms: the actions have other names
    """

    actions: tuple[str, ...] = TERSE_ACTIONS

    def __init__(
        self,
        game: gym.Env[Any, Any],
        wording: str = "terse",
        invented_words: bool = False,
        action_synonyms: bool = False,
    ) -> None:
        super().__init__(game)
        if wording not in ("terse", "sentences"):
            raise ValueError("wording must be terse or sentences")
        self.wording, self.invented_words = wording, invented_words
        self.actions = SYNONYM_ACTIONS if action_synonyms else TERSE_ACTIONS if wording == "terse" else SENTENCE_ACTIONS
        self.synonyms = {word: self.actions[n] for word, n in ALSO_UNDERSTOOD.items()}  # type: ignore[misc]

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
        carrying = "" if carried == "empty" else f" You carry a {carried}."
        if self.wording == "terse":
            # A small model learns far sooner with the direction next to the name, and the mission last as a question.
            things = ", ".join(f"{view[cell]} {_offset(*cell)}" for cell in seen) or "nothing"
            text = f"You see {things}.{carrying} Which way to {observation['mission']}?"
        else:
            sights = " ".join(_sentence(view[cell], *cell) for cell in seen) or "You see nothing."
            text = f"Your goal is to {observation['mission']}. {sights}{carrying}"
        return re.sub(r"\w+", lambda word: INVENTED.get(word[0], word[0]), text) if self.invented_words else text

    def pass_turn(self) -> tuple[float, bool, bool]:
        self.observation, reward, terminated, truncated, _ = self.game.step(Actions.done)
        return float(reward), terminated, truncated

    def expert_action(self) -> str:
        if self.advised_turn != self.turns:
            self.advice, self.advised_turn = self._advise(), self.turns
        return self.advice

    def _advise(self) -> str:
        ahead = self.inner.grid.get(*self.inner.front_pos)
        if ahead and ahead.contains:  # the bot does not know that a key can hide in a box
            self.bot = None
            return self.actions[Actions.toggle]
        # The bot has to hear of every step. After a gap, or a step that ruins its plan, it starts over.
        if self.bot and self.advised_turn == self.turns - 1 and self.last_action is not None:
            with contextlib.suppress(*BOT_GIVES_UP):
                return self.actions[self.bot.replan(self.last_action)]
        with contextlib.suppress(*BOT_GIVES_UP):
            self.bot = self._new_bot()
            return self.actions[self.bot.replan()]
        return self.actions[Actions.left]  # the level can no longer be won

    def _new_bot(self) -> Any:
        bot, mission = BabyAIBot(self.game), self.inner.instrs
        if isinstance(mission, PutNextInstr) and self.inner.carrying in mission.desc_move.obj_set:
            del bot.stack[2:]  # it would search for the object in its own hands
        bot.stack += [GoNextToSubgoal(bot, tuple(box.cur_pos)) for box in self.inner.grid.grid if box and box.contains]
        return bot


def _name(kind: int, colour: int, state: int) -> str:
    thing: str = IDX_TO_OBJECT[kind]
    if thing in ("unseen", "empty", "wall"):
        return thing
    return f"{DOOR_STATES[state] + ' ' if thing == 'door' else ''}{IDX_TO_COLOR[colour]} {thing}"


def _offset(right: int, forward: int) -> str:
    offsets = {"left": -right, "right": right, "forward": forward}
    return " ".join(f"{way} {steps}" for way, steps in offsets.items() if steps > 0)


def _sentence(thing: str, right: int, forward: int) -> str:
    offsets = {"left": -right, "right": right, "forward": forward}
    place = " and ".join(f"{steps} step{'s' * (steps > 1)} {way}" for way, steps in offsets.items() if steps > 0)
    return f"You see {'an' if thing.startswith('open') else 'a'} {thing} {place}."
