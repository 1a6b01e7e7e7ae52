"""Keep environments in this process and run calls on them, each with global random generators of its own."""

import random
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

import gymnasium as gym
import numpy as np

from envs.errors import EnvironmentFailure, UsageError
from envs.pool.loader import make

Result = TypeVar("Result")


class Host:
    def __init__(self, env_id: str, env_kwargs: dict[str, Any]) -> None:
        self.env_id, self.env_kwargs = env_id, env_kwargs
        self.envs: dict[int, gym.Env[str, str]] = {}
        self._random_states: dict[int, tuple[Any, Any]] = {}

    def holds(self, slot: int) -> bool:
        return slot in self.envs

    def call(self, slot: int, function: Callable[..., Result], *args: Any) -> Result:
        """`function(env, *args)`. An environment is built when first needed, and again after it fails."""
        try:
            with self._own_randomness(slot):
                if slot not in self.envs:
                    self.envs[slot] = make(self.env_id, **self.env_kwargs)
                return function(self.envs[slot], *args)
        except UsageError:
            raise
        except (Exception, SystemExit) as error:
            self._discard(slot)
            raise EnvironmentFailure(traceback.format_exc().strip()) from error

    def close(self) -> None:
        for slot in list(self.envs):
            self._discard(slot)

    def _discard(self, slot: int) -> None:
        with suppress(Exception):  # it may be broken, or never have been built
            self.envs.pop(slot).close()

    @contextmanager
    def _own_randomness(self, slot: int) -> Iterator[None]:
        """Many environments seed and draw from the global generators. So they disturb nobody, in any process."""
        outside = random.getstate(), np.random.get_state()
        own = self._random_states.get(slot) or (random.Random(0).getstate(), np.random.RandomState(0).get_state())
        random.setstate(own[0])
        np.random.set_state(own[1])
        try:
            yield
        finally:
            self._random_states[slot] = random.getstate(), np.random.get_state()
            random.setstate(outside[0])
            np.random.set_state(outside[1])
