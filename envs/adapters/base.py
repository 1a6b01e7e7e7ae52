"""What the adapters share: importing an optional package, and playing a game that takes typed commands."""

import shutil
from importlib import import_module
from typing import Any, NamedTuple

import gymnasium as gym

from envs.errors import UsageError
from envs.parsing import command_in


def require(module: str, extra: str, java: bool = False) -> Any:
    try:
        imported = import_module(module)
    except ImportError as error:
        install = f'pip install "cleanturn[{extra}]" (from a clone: pip install -e ".[{extra}]")'
        raise UsageError(f"This environment needs another package ({error}). Run: {install}") from error
    if java and not shutil.which("java"):
        raise UsageError(
            "This environment needs Java on the PATH. On Debian or Ubuntu: apt install default-jre-headless"
        )
    return imported


def one_of(name: str, value: str, choices: list[str]) -> str:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(choices)}")
    return value


class State(NamedTuple):
    observation: str
    actions: list[str]
    score: float  # so far, from 0 to 1
    won: bool
    lost: bool = False
    understood: bool = True


class CommandGame(gym.Env[str, str]):
    """A turn's reward is the change in score, so a return runs from 0 to 1. The step limit truncates."""

    task = ""

    def __init__(self, max_steps: int) -> None:
        if not isinstance(max_steps, int) or max_steps < 1:
            raise ValueError("max_steps must be a whole number, at least 1")
        self.max_steps = max_steps

    def begin(self, seed: int | None) -> State:
        """Start a game and set `task`."""
        raise NotImplementedError

    def perform(self, command: str) -> State:
        raise NotImplementedError

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[str, dict[str, Any]]:
        self.commands: list[str] = []
        self.state, self.paid = self.begin(seed), 0.0
        return self.state.observation.strip(), {"instructions": self.task.strip(), "actions": self.state.actions}

    def step(self, action: str) -> tuple[str, float, bool, bool, dict[str, Any]]:
        self.commands.append(command_in(action, self.state.actions))
        state = self.state = self.perform(self.commands[-1])
        reward, self.paid = state.score - self.paid, state.score
        terminated = state.won or state.lost
        info = {"actions": state.actions, "invalid": not state.understood, "success": state.won}
        return (
            state.observation.strip(),
            reward,
            terminated,
            not terminated and len(self.commands) >= self.max_steps,
            info,
        )

    def next_on(self, gold_path: list[str]) -> str:
        """The first command of the path that has not been given yet. It does not plan a way back from a detour."""
        done = 0
        for command in self.commands:
            done += done < len(gold_path) and command.casefold() == gold_path[done].casefold()
        return gold_path[done] if done < len(gold_path) else "look around"
