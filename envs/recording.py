"""Play an environment at random or by its expert, and log each reply's true probability."""

import math
import random
from collections.abc import Iterator
from contextlib import closing
from typing import Any, Literal

from envs.episodes import Episode, Message
from envs.errors import UsageError
from envs.logs import Log
from envs.pool import Pool
from envs.shapes import Shape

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
