"""The base of environments that put words on a gymnasium game with discrete actions."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import gymnasium as gym

from envs.errors import UsageError
from envs.parsing import match_action


class Worded(gym.Env[str, str]):
    """Subclasses name the actions, in the game's order, and describe its observations."""

    actions: tuple[str, ...]
    synonyms: ClassVar[dict[str, str]] = {}
    instructions = ""
    history_turns = 0  # each observation stands alone
    max_new_tokens = 8

    def __init__(self, game: gym.Env[Any, Any]) -> None:
        self.game = game
        self.inner: Any = game.unwrapped
        self.first_action = int(getattr(game.action_space, "start", 0))
        self.turn_limit = game.spec.max_episode_steps if game.spec else None

    @property
    def max_steps(self) -> int | None:
        return self.turn_limit or getattr(self.inner, "max_steps", None)

    def describe(self, observation: Any) -> str:
        raise NotImplementedError

    def pass_turn(self) -> tuple[float, bool, bool]:
        """Reward, terminated and truncated for a reply that names no action. By default nothing moves."""
        return 0.0, False, False

    def is_success(self, reward: float, terminated: bool) -> bool | None:
        return terminated and reward > 0

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[str, dict[str, Any]]:
        self.observation, _ = self.game.reset(seed=seed, options=options)
        self.turns = 0
        self.last_action: int | None = None
        return self.describe(self.observation), {"instructions": self.instructions, "actions": list(self.actions)}

    def step(self, action: str) -> tuple[str, float, bool, bool, dict[str, Any]]:
        name = match_action(action, [*self.actions, *self.synonyms])
        if name is None:
            self.last_action = None
            reward, terminated, truncated = self.pass_turn()
        else:
            self.last_action = self.actions.index(self.synonyms.get(name, name))
            self.observation, payment, terminated, truncated, _ = self.game.step(self.first_action + self.last_action)
            reward = float(payment)
        self.turns += 1
        truncated = truncated or self.turns == self.turn_limit  # the game's own clock misses passed turns
        info = {"actions": list(self.actions), "invalid": name is None, "success": self.is_success(reward, terminated)}
        reminder = "" if name else f"That was no action. Reply with one of: {', '.join(self.actions)}. "
        return reminder + self.describe(self.observation), reward, terminated, truncated, info

    def close(self) -> None:
        self.game.close()


class Described(Worded):
    """Any gymnasium game with discrete actions, given a describing function and the actions' names in order.

    `success(reward, terminated)` judges the last step; without it, success is a return above zero.
    """

    def __init__(
        self,
        game: gym.Env[Any, Any],
        describe: Callable[[Any], str],
        actions: Sequence[str],
        instructions: str = "",
        success: Callable[[float, bool], bool] | None = None,
    ) -> None:
        super().__init__(game)
        if not isinstance(game.action_space, gym.spaces.Discrete) or not game.action_space.n == len(
            set(actions)
        ) == len(actions):
            raise UsageError(
                f"The game's actions are {game.action_space}. Give each of a Discrete space a name of its own."
            )
        self.words, self.actions, self.instructions, self.judge = describe, tuple(actions), instructions, success

    def describe(self, observation: Any) -> str:
        return self.words(observation)

    def is_success(self, reward: float, terminated: bool) -> bool | None:
        return self.judge(reward, terminated) if self.judge else None
