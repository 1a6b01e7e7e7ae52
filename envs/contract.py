"""Reset and step one environment, holding it to the text contract."""

import math
import random
import reprlib
from collections.abc import Sequence
from typing import Any, TypeVar

import gymnasium as gym
import numpy as np

from envs.episodes import MAX_EPISODE_TURNS, Episode, Step
from envs.errors import UsageError
from envs.tools import schemas

FIRST_VALIDATION_SEED, FIRST_EVAL_SEED = 999_000_000, 1_000_000_000  # training seeds stay below both
Task = TypeVar("Task")


def choose_task(
    seed: int | None, training: Sequence[Task], evaluation: Sequence[Task], validation: Sequence[Task] = ()
) -> Task:
    """The task for a seed: drawn from the training ones, or for an evaluation seed the next unseen one in order."""
    evaluating = seed is not None and seed >= FIRST_EVAL_SEED
    if not (evaluation if evaluating else training):
        raise UsageError(f"The environment has no {'evaluation' if evaluating else 'training'} tasks.")
    if seed is not None and evaluating:
        return evaluation[(seed - FIRST_EVAL_SEED) % len(evaluation)]
    if seed is not None and seed >= FIRST_VALIDATION_SEED and validation:
        return validation[(seed - FIRST_VALIDATION_SEED) % len(validation)]
    return random.Random(seed).choice(training)


def start(env: gym.Env[str, str], seed: int) -> Episode:
    random.seed(seed)  # for environments that draw from the global generators
    np.random.seed(seed)
    observation, info = _unpack(env.reset(seed=seed), "reset", "observation, info")
    messages = [{"role": "user", "content": _text(observation, "observation")}]
    if instructions := info.get("instructions"):
        messages.insert(0, {"role": "system", "content": _text(instructions, "instructions")})
    limit = max(MAX_EPISODE_TURNS, preference(env, "max_steps") or 0)
    window, tools = preference(env, "history_turns"), schemas(info.get("tools"))
    return Episode(seed, messages, _actions(info), history_turns=window, max_turns=limit, tools=tools)


def preference(env: gym.Env[str, str], name: str) -> Any:
    """A setting that the environment states as an attribute."""
    value = env.get_wrapper_attr(name) if env.has_wrapper_attr(name) else None
    return value if value is None or isinstance(value, str) else int(value)


def has_expert(env: gym.Env[str, str]) -> bool:
    return env.has_wrapper_attr("expert_action")


def expert_action(env: gym.Env[str, str]) -> str:
    if not has_expert(env):
        raise UsageError("This environment has no expert. Give it an expert_action method, or use --policy random.")
    return _text(env.get_wrapper_attr("expert_action")(), "expert action")


def step(env: gym.Env[str, str], reply: str) -> Step:
    observation, reward, terminated, truncated, info = _unpack(
        env.step(reply), "step", "observation, reward, terminated, truncated, info"
    )
    success = None if info.get("success") is None else bool(info["success"])
    observation, invalid = _text(observation, "observation"), bool(info.get("invalid"))
    if (role := info.get("role") or "user") not in ("user", "tool"):
        raise UsageError(f"The environment's info['role'] is {reprlib.repr(role)}. Return 'tool' or 'user'.")
    return Step(observation, _reward(reward), bool(terminated), bool(truncated), _actions(info), invalid, success, role)


def _unpack(result: Any, method: str, fields: str) -> tuple[Any, ...]:
    if not isinstance(result, tuple | list) or len(result) != len(fields.split()) or not isinstance(result[-1], dict):
        raise UsageError(f"The environment's {method} returned {reprlib.repr(result)}. Return ({fields}), info a dict.")
    return tuple(result)


def _text(value: Any, what: str) -> str:
    if not isinstance(value, str):
        raise UsageError(
            f"The environment's {what} is not a string but {type(value).__name__} {reprlib.repr(value)}. "
            "Return it in words."
        )
    return value.encode(errors="replace").decode()  # a plain string, without the half emoji that tokenizers refuse


def _reward(value: Any) -> float:
    try:
        if not isinstance(value, str) and math.isfinite(value):
            return float(value)
    except TypeError:
        pass
    raise UsageError(f"The environment's reward is {reprlib.repr(value)}. Return a finite number from step.")


def _actions(info: dict[str, Any]) -> list[str]:
    """A copy without repeats, so that the environment may go on to change its own list."""
    actions = info.get("actions")
    if actions is None:
        return []
    if isinstance(actions, str | set) or not hasattr(actions, "__iter__"):  # a set's order differs between processes
        raise UsageError(f"The environment's info['actions'] is {reprlib.repr(actions)}. Return a list of strings.")
    return list(dict.fromkeys(_text(action, "listed action") for action in actions))
