"""A one-turn task made of prompts and a reward function, as in classic RLHF."""

import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gymnasium as gym

from envs.tasks import Tasks
from envs.user_code import find

RUNNING_TEXT = "{{ bos_token }}{% for message in messages %}{{ message.content }}{% endfor %}"


class Prompts(gym.Env[str, str]):
    """Pays `reward(prompt, reply)`, which also gets any field of the prompt's row that it names as a parameter.

    Args:
        path: a text file with a prompt on each line, or JSON Lines of objects with a "prompt"
        reward: the function, or its name as file.py:function or module:function
        eval_path: prompts for evaluation; by default a fifth of `path` is kept for it
        instructions: a system prompt
        continue_text: the reply continues the prompt, with no chat layout between them
        success_at: the reward that counts as success; by default any above zero
    """

    def __init__(
        self,
        path: str | Path,
        reward: str | Callable[..., float],
        eval_path: str | Path | None = None,
        instructions: str = "",
        continue_text: bool = False,
        success_at: float | None = None,
    ) -> None:
        self.tasks = Tasks(path, eval_path, key="prompt")
        self.reward = find(reward, "--env-kwargs") if isinstance(reward, str) else reward
        self.fields = dict(list(inspect.signature(self.reward).parameters.items())[2:])
        self.instructions, self.success_at = instructions, success_at
        self.chat_template = RUNNING_TEXT if continue_text else None

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[str, dict[str, Any]]:
        self.row = self.tasks.choose(seed)
        return self.row["prompt"], {"instructions": self.instructions}

    def step(self, action: str) -> tuple[str, float, bool, bool, dict[str, Any]]:
        takes_all = any(field.kind is field.VAR_KEYWORD for field in self.fields.values())
        fields = {
            key: value for key, value in self.row.items() if key in self.fields or (takes_all and key != "prompt")
        }
        reward = self.reward(self.row["prompt"], action, **fields)
        return "", reward, True, False, {} if self.success_at is None else {"success": reward >= self.success_at}
