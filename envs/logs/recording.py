"""Play an environment at random or by its expert, and log each reply's true probability."""

import math
import random
import time
from collections.abc import Iterator
from contextlib import closing, suppress
from functools import partial
from typing import Any, Literal

from envs.episodes import Episode, Message
from envs.errors import UsageError
from envs.logs.log import Log
from envs.logs.shapes import Shape
from envs.pool import Pool
from envs.pool.loader import parse_kwargs

Policy = Literal["random", "expert"]


def play(pool: Pool, policy: Policy, epsilon: float, seed: int) -> Iterator[Episode]:
    """Episodes without end from a pool of one. The expert acts at random in a share `epsilon` of its turns."""
    rng, epsilon = random.Random(seed), 1.0 if policy == "random" else epsilon
    while True:
        actions = pool.episodes[0].actions
        if epsilon and not actions:
            raise UsageError("Random play needs listed actions, and the environment gives none in info['actions'].")
        advice = pool.expert_action(0) if epsilon < 1 else None
        content = rng.choice(actions) if rng.random() < epsilon else advice
        probability = (1 - epsilon) * (content == advice) + (epsilon / len(actions) if content in actions else 0)
        reply: Message = {"content": content, "logprob": math.log(probability)}
        (episode,) = pool.step([reply | {"actions": actions} if content in actions else reply])
        if episode.done:
            pool.report()  # or the pool would keep every episode
            yield episode


def random_log(env_id: str, env_kwargs: dict[str, Any], turns: int, seed: int, min_return: float | None) -> Log:
    """At least so many turns of random play, less the episodes under `min_return`."""
    print(f"No --data was given, so this run records {turns:,} turns of random play in {env_id}.")
    episodes = []
    with closing(Pool(env_id, env_kwargs, 1, seed)) as pool:
        for episode in play(pool, "random", 1.0, seed):
            if min_return is None or episode.reward >= min_return:
                episodes.append(Shape().episode(episode.record()))
            if (turns := turns - len(episode.replies)) <= 0:
                break
    if not episodes:
        raise UsageError(f"Nothing to train on: no episode of random play reached --min-return {min_return}.")
    return Log(episodes)


def turns_to_a_reward(settings: dict[str, Any], seconds: float = 10, most_turns: int = 20_000) -> str:
    """A sentence on how soon random play is rewarded, measured in an environment of its own."""
    rng, turns, rewards = random.Random(0), 0, 0
    kwargs = parse_kwargs(settings["env_kwargs"])
    make_pool = partial(Pool, settings["env_id"], kwargs, 1, 0, settings["env_workers"], settings["env_timeout"])
    with suppress(UsageError), closing(make_pool()) as pool:  # a measurement that fails must not end the run
        deadline = time.monotonic() + seconds
        while pool.episodes[0].actions and rewards < 30 and turns < most_turns and time.monotonic() < deadline:
            (episode,) = pool.step([{"content": rng.choice(pool.episodes[0].actions)}])
            turns, rewards = turns + 1, rewards + (episode.messages[-2]["reward"] != 0)
    if not turns:
        return "There is no random play to compare with: that needs a second environment, with listed actions."
    if not rewards:
        return f"Random play found none in {turns:,} turns either."
    return f"Random play needs about {turns / rewards:,.0f} turns for one."
