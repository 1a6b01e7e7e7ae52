"""Turn an `--env-id` into a text environment."""

import importlib
import importlib.util
import json
import sys
from collections.abc import Callable
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

import gymnasium as gym

from envs.babyai import BabyAI
from envs.errors import UsageError
from envs.toy_text import Blackjack, FrozenLake, Taxi

# Games that get words, by the start of their entry point, which covers every id and size of each.
WORDED = {
    "gymnasium.envs.toy_text.blackjack": Blackjack,
    "gymnasium.envs.toy_text.frozen_lake": FrozenLake,
    "gymnasium.envs.toy_text.taxi": Taxi,
    "minigrid.envs.babyai": BabyAI,
}

gym.register("GuessNumber-v0", "envs.guess_number:GuessNumber")


def make(env_id: str, **kwargs: Any) -> gym.Env[str, str]:
    """Build the environment named by a registered id, `module:Id-v0` or `path/to/file.py:ClassName`."""
    source, _, name = env_id.rpartition(":")
    build = _class_in_file(source, name) if source.endswith(".py") else _registered(source, name)
    try:
        env = build(**kwargs)
    except (TypeError, ValueError, KeyError, AssertionError) as error:
        if not kwargs and "required" not in str(error):
            raise  # a bug in the environment, whose author needs the traceback
        cause = str(error).split(" was raised from the environment creator")[0]
        raise UsageError(f"{env_id} cannot be built with {kwargs}: {cause}. Check --env-kwargs.") from error
    if not isinstance(env, gym.Env):
        raise UsageError(f"{env_id} is not an environment. Make it a subclass of gymnasium.Env.")
    return env


def parse_kwargs(text: str) -> dict[str, Any]:
    """Read the value of `--env-kwargs`."""
    try:
        if isinstance(kwargs := json.loads(text), dict):
            return kwargs
    except json.JSONDecodeError:
        pass
    raise UsageError(f"""--env-kwargs is {text}, which is not a JSON object. Write it like '{{"tries": 5}}'.""")


def _registered(module: str, name: str) -> Callable[..., gym.Env[str, str]]:
    try:
        if module:
            if "" not in sys.path:
                sys.path.append("")  # an installed command does not look in the working folder by itself
            importlib.import_module(module)
        spec = gym.spec(name)
    except ImportError as error:
        raise UsageError(f"Cannot import {module}: {error}. Install it, or correct --env-id.") from error
    except gym.error.Error as error:
        raise UsageError(
            f"Unknown environment {name}: {error} Give --env-id an id such as GuessNumber-v0, Blackjack-v1 or "
            "BabyAI-GoToLocal-v0, or module:Id-v0, or file.py:ClassName."
        ) from error
    wording = next((cls for start, cls in WORDED.items() if str(spec.entry_point).startswith(start)), None)

    def build(**kwargs: Any) -> gym.Env[str, str]:
        env = gym.make(spec, disable_env_checker=True, **kwargs)  # the checker insists on spaces
        return wording(env) if wording else env

    return build


def _class_in_file(path: str, name: str) -> Callable[..., gym.Env[str, str]]:
    if not Path(path).is_file():
        raise UsageError(f"There is no file {path}. Correct the path in --env-id.")
    build: Callable[..., gym.Env[str, str]] | None = getattr(_import_file(Path(path).resolve()), name, None)
    if not callable(build):
        raise UsageError(f"{path} defines no class {name}. Correct the name in --env-id.")
    return build


@cache
def _import_file(path: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(f"envs_file_{path.stem}", path)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.path.append(str(path.parent))  # so that the file can import its neighbours, as when it is run
    spec.loader.exec_module(module)
    return module
