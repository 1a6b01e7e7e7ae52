"""Reset and step one environment, holding it to the text contract."""

import math
import reprlib
from typing import Any

import gymnasium as gym

from envs.episodes import Episode, Message
from envs.errors import UsageError

MAX_EPISODE_TURNS = 5000  # truncates an episode that would never end; above every built-in step limit


def start(env: gym.Env[str, str], seed: int) -> Episode:
    observation, info = _unpack(env.reset(seed=seed), "reset", "observation, info")
    messages = [{"role": "user", "content": _text(observation, "observation")}]
    if instructions := info.get("instructions"):
        messages.insert(0, {"role": "system", "content": _text(instructions, "instructions")})
    return Episode(seed, messages, _actions(info), history_turns=preference(env, "history_turns"))


def preference(env: gym.Env[str, str], name: str) -> int | None:
    """A setting that the environment states as an attribute."""
    value = env.get_wrapper_attr(name) if env.has_wrapper_attr(name) else None
    return None if value is None else int(value)


def expert_action(env: gym.Env[str, str]) -> str:
    if not env.has_wrapper_attr("expert_action"):
        raise UsageError("This environment has no expert. Give it an expert_action method, or use --policy random.")
    return _text(env.get_wrapper_attr("expert_action")(), "expert action")


def advance(env: gym.Env[str, str], episode: Episode, reply: Message) -> None:
    """Take one real step with the reply's content, and add both the reply and its answer to the episode."""
    observation, reward, terminated, truncated, info = _unpack(
        env.step(reply["content"]), "step", "observation, reward, terminated, truncated, info"
    )
    message = {"role": "assistant", **reply, "reward": _reward(reward)}
    if info.get("invalid"):
        message["invalid"] = True
    episode.messages += [message, {"role": "user", "content": _text(observation, "observation")}]
    episode.actions = _actions(info)
    episode.terminated = bool(terminated)
    episode.truncated = not terminated and bool(truncated or len(episode.messages) > 2 * MAX_EPISODE_TURNS)
    if episode.done:
        episode.success = bool(info.get("success", episode.reward > 0))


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
    return str(value)  # numpy's strings would not load from a checkpoint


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
