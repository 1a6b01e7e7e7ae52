"""Work with an environment, without a model."""

import json
from contextlib import closing
from itertools import islice
from pathlib import Path

import tyro
from tqdm import tqdm

from envs import Pool, UsageError, command, parse_kwargs
from envs.recording import Policy, play


def record(
    env_id: str,
    out: Path,
    env_kwargs: str = "{}",
    policy: Policy = "random",
    epsilon: float = 0.0,
    episodes: int = 100,
    seed: int = 1,
) -> None:
    """Write episodes with the true log-probability of each reply, for ppo-offline.

    Args:
        env_id: a registered id, module:Id-v0, or path/to/file.py:ClassName
        out: a new JSON Lines file
        env_kwargs: a JSON object of arguments for the environment
        policy: choose uniformly among the listed actions, or ask the environment's expert
        epsilon: the share of turns in which the expert acts at random instead
        episodes: how many to play
        seed: seeds the episodes and the choices
    """
    if not 0 <= epsilon <= 1 or episodes < 1 or seed < 0:
        raise UsageError("--epsilon must be between 0 and 1, --episodes at least 1 and --seed at least 0.")
    if out.is_file() and out.stat().st_size:
        raise UsageError(f"{out} already exists. Delete it, or choose another --out.")
    turns, wins, total = 0, 0, 0.0
    with closing(Pool(env_id, parse_kwargs(env_kwargs), 1, seed)) as pool:
        try:
            out.parent.mkdir(parents=True, exist_ok=True)
            file = out.open("w", encoding="utf-8")
        except OSError as error:
            raise UsageError(f"Cannot write {out}: {error.strerror}. Choose another --out.") from error
        with file:
            played = islice(play(pool, policy, epsilon, seed), episodes)
            for episode in tqdm(played, "Recording", episodes, leave=False, unit=" episodes", disable=None):
                file.write(json.dumps(episode.record()) + "\n")
                turns, wins, total = turns + len(episode.replies), wins + episode.success, total + episode.reward
    print(f"Wrote {episodes:,} episodes, {turns:,} turns, to {out}: success {wins / episodes:.2f}, ", end="")
    print(f"return {total / episodes:.2f}.")


if __name__ == "__main__":
    with command(interrupted=""):
        tyro.extras.subcommand_cli_from_dict({"record": record}, prog="python -m envs", description=__doc__)
