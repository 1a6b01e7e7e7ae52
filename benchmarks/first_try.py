"""Train on tasks in first-draft wording with no flag but the budget, and compare with random and best play.

python benchmarks/first_try.py --seeds 1
"""

import json
import random
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from statistics import mean

import gymnasium as gym
import tyro

from envs import contract, make
from envs.run.report import read_rows
from learning import FIRST_TRY, run
from results import boil

Player = Callable[[gym.Env[str, str], list[str]], str]


def mean_return(env: gym.Env[str, str], player: Player, episodes: int, repeats: int) -> float:
    """On the evaluation's own episodes, so that their luck is the same."""
    returns = []
    for number in list(range(episodes)) * repeats:
        episode = contract.start(env, contract.FIRST_EVAL_SEED + number)
        while not episode.done:
            reply = player(env, episode.actions)
            episode.add({"content": reply}, contract.step(env, reply))
        returns.append(episode.reward)
    return mean(returns)


def line(folder: Path) -> str:
    figures, rng = boil(folder), random.Random(0)
    final = figures["final_eval"]
    with closing(make(json.loads((folder / "args.json").read_bytes())["env_id"])) as env:
        chance = mean_return(env, lambda _, actions: rng.choice(actions), final["episodes"], repeats=20)
        best = mean_return(env, lambda env, _: contract.expert_action(env), final["episodes"], repeats=1)
    early = [row["losses/explained_variance"] for row in read_rows(folder / "metrics.jsonl")[4:12]]
    name, _, seed = folder.name.rpartition("-")
    cells = [f"`{name}`", seed, f"{figures['global_step']:,}", f"{final['success_rate']:.2f}"]
    cells += [f"{value:.3g}" for value in (chance, final["mean_return"], best)]
    cells += [f"{(final['mean_return'] - chance) / (best - chance):.0%}", f"{mean(early):.2f}"]
    return f"| {' | '.join(cells)} |"


def main(rows: tuple[str, ...] = tuple(FIRST_TRY), seeds: tuple[int, ...] = (1,), out: Path = Path("runs")) -> None:
    lines = [line(run(name, seed, out)) for name in rows for seed in seeds]
    print("| row | seed | turns | success | random return | trained | best | of the way | early critic |")
    print("| --- " * 9 + "|", *lines, sep="\n")


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
