"""Turn an `--env-id` into a text environment."""

import json
from collections.abc import Callable
from inspect import signature
from typing import Any

import gymnasium as gym

from envs.errors import UsageError
from envs.games.babyai import BabyAI
from envs.games.toy_text import Blackjack, FrozenLake, Taxi
from envs.user_code import find, load

# Games that get words, by the start of their entry point, which covers every id and size of each.
WORDED = {
    "gymnasium.envs.toy_text.blackjack": Blackjack,
    "gymnasium.envs.toy_text.frozen_lake": FrozenLake,
    "gymnasium.envs.toy_text.taxi": Taxi,
    "minigrid.envs.babyai": BabyAI,
    "envs.games.mixed_missions": BabyAI,
}

OWN = {
    "GuessNumber-v0": "envs.games.guess_number:GuessNumber",
    "HTTP-v0": "envs.adapters.http:OverHTTP",
    "Prompts-v0": "envs.games.prompts:Prompts",
    "ALFWorld-v0": "envs.adapters.alfworld:ALFWorld",
    "GEM-v0": "envs.adapters.gem:Gem",
    "ScienceWorld-v0": "envs.adapters.scienceworld:ScienceWorld",
    "TextWorldExpress-v0": "envs.adapters.textworld_express:TextWorldExpress",
}
for env_id, entry_point in OWN.items():
    gym.register(env_id, entry_point)
gym.register("BabyAI-Mixed-v0", "envs.games.mixed_missions:MixedMissions")


def make(env_id: str, **kwargs: Any) -> gym.Env[str, str]:
    """Build the environment named by a registered id, `module:Id-v0` or `path/to/file.py:ClassName`."""
    source, _, name = env_id.rpartition(":")
    build = find(env_id, "--env-id") if source.endswith(".py") else _registered(source, name)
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


def parse_kwargs(text: str, flag: str = "--env-kwargs", example: str = '{"tries": 5}') -> dict[str, Any]:
    """Read a flag's JSON object."""
    try:
        if isinstance(kwargs := json.loads(text), dict):
            return kwargs
    except json.JSONDecodeError:
        pass
    raise UsageError(f"{flag} is {text}, which is not a JSON object. Write it like '{example}'.")


def _registered(module: str, name: str) -> Callable[..., gym.Env[str, str]]:
    if module:
        load(module, "--env-id")
    try:
        spec = gym.spec(name)
    except gym.error.Error as error:
        raise UsageError(
            f"Unknown environment {name}: {error} Give --env-id an id that `python -m envs list` shows, "
            "or module:Id-v0, or file.py:ClassName."
        ) from error
    wording = next((cls for start, cls in WORDED.items() if str(spec.entry_point).startswith(start)), None)

    def build(**kwargs: Any) -> gym.Env[str, str]:
        options = list(signature(wording).parameters)[1:] if wording else []
        wording_kwargs = {name: kwargs.pop(name) for name in options if name in kwargs}
        env = gym.make(spec, disable_env_checker=True, **kwargs)  # the checker insists on spaces
        return wording(env, **wording_kwargs) if wording else env

    return build
