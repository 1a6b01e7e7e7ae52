"""Exploration-based trajectory optimisation (ETO): clone an expert, explore, and prefer its episode to ours by DPO.

python -m envs record --env-id BabyAI-GoToLocal-v0 --policy expert --episodes 100 --out expert.jsonl
python examples/eto.py --data expert.jsonl --env-id BabyAI-GoToLocal-v0

It takes the flags of ppo_offline.py and replaces its rounds of PPO. Unlike those it plays the environment, from the
`seed` of each logged episode. --ppo-rounds counts its rounds, and the last is kept.
"""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

import ppo_offline as ppo
from envs import Dashboard, Log, Pool, Record, UsageError, log_settings, parse_kwargs, ranks
from envs.logs import read_log

Pair = tuple[ppo.Trajectory, ppo.Trajectory]  # the better episode of a task, and the worse


@dataclass
class Args(ppo.Args):
    """Train a language-model agent with ETO."""

    ppo_rounds: int = 2
    """rounds of exploring and DPO"""
    dpo_beta: float = 0.1
    """higher holds the policy nearer to the one that explored"""
    dpo_learning_rate: float = 2e-5
    """the adapter's learning rate in DPO"""
    pairs_per_step: int = 8
    """pairs in an optimiser step"""


def explore(agent: ppo.Agent, pool: Pool, logged: list[Record]) -> list[Pair]:
    """Play each logged task again, and pair the two episodes where their returns differ."""
    played = pool.play_out(ppo.policy_of(agent), [episode["seed"] for episode in logged])
    rivals = [(theirs, ours.record()) for theirs, ours in zip(logged, played, strict=True)]
    ranked = [sorted(both, key=lambda e: -e["reward"]) for both in rivals if both[0]["reward"] != both[1]["reward"]]
    return [(ppo.tokenize(agent.prompter, better), ppo.tokenize(agent.prompter, worse)) for better, worse in ranked]


def log_ratios(agent: ppo.Agent, trajectory: ppo.Trajectory) -> Iterator[Tensor]:
    """log(policy / frozen policy) of the agent's own turns, a pack at a time."""
    for pack in agent.packs(trajectory):
        pairs = zip(pack, agent(pack)[0], strict=True)
        yield torch.stack([own[turn.taken].sum() - turn.logprobs.sum() for turn, own in pairs]).sum()


def backward(agent: ppo.Agent, pairs: list[Pair], beta: float) -> float:
    """Accumulate the gradient of the mean of -log sigmoid(beta * margin), and return that loss.

    The margin is found first without a graph. Its weight in the gradient is then known, and packs can run one by one.
    """
    losses = []
    for better, worse in pairs:
        with torch.no_grad():
            margin = beta * torch.as_tensor(sum(log_ratios(agent, better)) - sum(log_ratios(agent, worse)))
        for sign, trajectory in (1, better), (-1, worse):
            for log_ratio in log_ratios(agent, trajectory):
                (-sign * beta * torch.sigmoid(-margin) * log_ratio / len(pairs)).backward()
        losses.append(-torch.nn.functional.logsigmoid(margin).item())
    return float(np.mean(losses))


def improve(agent: ppo.Agent, optimizer: Optimizer, _: Any, progress: ppo.Progress, bar: Dashboard) -> Iterator[Any]:
    args: Any = agent.args
    logged = list(read_log([bar.run.path / "episodes.jsonl"]))
    with closing(Pool(args.env_id, parse_kwargs(args.env_kwargs), args.num_envs, args.seed, args.env_workers)) as pool:
        while progress.passes < args.bc_epochs + args.ppo_rounds:
            if not (pairs := explore(agent, pool, logged)):
                progress.stopped = "the policy equals the log on every task"
                return
            ppo.freeze(agent, [trajectory for pair in pairs for trajectory in pair])
            order = np.random.default_rng([args.seed, progress.passes]).permutation(len(pairs))
            optimizer.state.clear()
            optimizer.param_groups[0]["lr"], losses = args.dpo_learning_rate, []
            for start in range(0, len(pairs), args.pairs_per_step):
                optimizer.zero_grad()
                losses.append(backward(agent, [pairs[n] for n in order[start:][: args.pairs_per_step]], args.dpo_beta))
                ppo.descend(agent, optimizer)
            progress.passes, progress.best = progress.passes + 1, ppo.snapshot(agent)
            progress.gains.append(0.0)  # of equal gains, the script keeps the last
            explored = sum(len(episode.replies) for episode in pool.report()[0])
            yield {"losses/dpo_loss": float(np.mean(losses)), "charts/pairs": len(pairs), "charts/explored": explored}


def open_log(args: Args) -> Log:
    log = log_settings.open_log(args)
    if not args.env_id or not all("seed" in episode for episode in log):
        raise UsageError("ETO replays the logged tasks. It needs --env-id, and a `seed` in every episode.")
    if ranks.size > 1 or args.pairs_per_step < 1:
        raise UsageError("ETO runs in one process, with --pairs-per-step at least 1.")
    return log


def settle(args: Args, *rest: Any) -> dict[str, Any]:
    """PPO gives up its rounds on a flawless log. ETO finds its own failures, so the log need only suit cloning."""
    passes = {"bc_epochs": 3 if args.bc_epochs < 0 else args.bc_epochs, "ppo_rounds": args.ppo_rounds}
    return log_settings.settle(replace(args, bc_epochs=1, ppo_rounds=0), *rest) | passes


if __name__ == "__main__":
    vars(ppo).update(Args=Args, improve=improve, open_log=open_log, settle=settle)
    ppo.cli()
