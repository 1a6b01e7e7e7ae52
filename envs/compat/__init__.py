"""What exists only so that programs written against version 0.1 keep working. Nothing new should use it."""

import sys
from functools import wraps
from importlib import import_module
from typing import Any

MOVED = {
    "babyai": "games.babyai",
    "charts": "run.charts",
    "checkup": "pool.checkup",
    "command": "run.command",
    "dashboard": "run.dashboard",
    "diagnoses": "run.diagnoses",
    "guess_number": "games.guess_number",
    "host": "pool.host",
    "layout": "chat.layout",
    "loader": "pool.loader",
    "log_settings": "compat.log_settings",
    "prompts": "games.prompts",
    "ranks": "pool.ranks",
    "recording": "logs.recording",
    "report": "run.report",
    "runs": "run.folder",
    "settings": "run.settings",
    "shapes": "logs.shapes",
    "slots": "pool.slots",
    "tokenized": "logs.tokenized",
    "toy_text": "games.toy_text",
    "worded": "games.worded",
    "worker": "pool.worker",
}
RENAMED = {"descend": "optimizer_step", "judge": "assign_advantages"}  # in both scripts


def keep_old_modules() -> None:
    """Make `envs.layout` the very module that `envs.chat.layout` is, and so on."""
    for old, new in MOVED.items():
        module = sys.modules[f"envs.{old}"] = import_module(f"envs.{new}")
        vars(sys.modules["envs"]).setdefault(old, module)


def keep_old_names(script: dict[str, Any]) -> None:
    """Give a script's renamed functions their old names too. Replacing either name replaces the function."""
    for old, new in RENAMED.items():
        if new in script and old not in script:  # a user's copy may have dropped the one, or taken the other
            script[old] = script[new]
            script[new] = _forward(script, old)


def say_what_changed(checkpoint: dict[str, Any]) -> None:
    """For an online run that is resumed."""
    if "returns_seen" not in checkpoint["critic"]:
        print(
            "This run was saved by version 0.1. Its policy and flags stay. From here on, the critic is fitted apart "
            "from the policy, the size of rewards does not matter, and when scoring --ent-coef pays for the mean "
            "log-probability of the listed actions, not for their entropy."
        )


def _forward(script: dict[str, Any], name: str) -> Any:
    original = script[name]

    @wraps(original)
    def call(*args: Any, **kwargs: Any) -> Any:
        replaced = script[name] is not original
        return script[name](*(args[:2] if replaced else args), **kwargs)  # in 0.1, both took two arguments

    return call
