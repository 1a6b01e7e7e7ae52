"""A one-turn task made of prompts and a reward function, as in classic RLHF."""

import inspect
import random
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gymnasium as gym

from envs.contract import choose_task
from envs.errors import UsageError
from envs.jsonfile import read_records
from envs.user_code import find

Row = dict[str, Any]  # a "prompt", and any other fields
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
        rows = read_prompts(Path(path))
        if eval_path:
            evaluation = read_prompts(Path(eval_path))
        else:
            evaluation = random.Random(0).sample(rows, max(1, len(rows) // 5))
        unseen = {row["prompt"] for row in evaluation}
        self.splits = [row for row in rows if row["prompt"] not in unseen], evaluation
        if not self.splits[0]:
            raise UsageError(f"{path} has no prompt left for training beside those for evaluation. Add more.")
        self.reward = find(reward, "--env-kwargs") if isinstance(reward, str) else reward
        self.fields = dict(list(inspect.signature(self.reward).parameters.items())[2:])
        self.instructions, self.success_at = instructions, success_at
        self.chat_template = RUNNING_TEXT if continue_text else None

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[str, dict[str, Any]]:
        self.row = choose_task(seed, *self.splits)
        return self.row["prompt"], {"instructions": self.instructions}

    def step(self, action: str) -> tuple[str, float, bool, bool, dict[str, Any]]:
        takes_all = any(field.kind is field.VAR_KEYWORD for field in self.fields.values())
        fields = {
            key: value for key, value in self.row.items() if key in self.fields or (takes_all and key != "prompt")
        }
        reward = self.reward(self.row["prompt"], action, **fields)
        return "", reward, True, False, {} if self.success_at is None else {"success": reward >= self.success_at}


def read_prompts(path: Path) -> list[Row]:
    if not path.is_file():
        raise UsageError(f"There is no file {path}. Correct the path in --env-kwargs.")
    rows = []
    if path.suffix.lower() in (".json", ".jsonl", ".ndjson"):
        for line, record in read_records(path, lambda _: False):
            rows.append(record if isinstance(record, dict) else {"prompt": record})
            if not isinstance(prompt := rows[-1].get("prompt"), str) or not prompt.strip():
                raise UsageError(f'{path}, line {line}: there is no text under "prompt".')
    else:
        try:
            rows = [{"prompt": line.strip()} for line in path.read_text("utf-8-sig").split("\n") if line.strip()]
        except UnicodeDecodeError as error:
            raise UsageError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    if not rows:
        raise UsageError(f"{path} holds no prompts.")
    return rows
