"""GRPO: no critic. Several episodes start from one seed, and each is judged against the others.

python examples/grpo.py --group-size 4 --num-envs 4

It takes the flags of ppo_multiturn.py and replaces its rollout and advantages. An iteration is
--num-envs whole episodes, so --num-steps, --gamma and --gae-lambda do nothing, and the last one may
run past --total-timesteps. The paper: https://arxiv.org/abs/2402.03300
"""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

import ppo_multiturn as ppo
from envs import Episode, Message, Pool, UsageError, override
from envs.contract import FIRST_VALIDATION_SEED


@dataclass
class Args(ppo.Args):
    """Train a language model to act in a multi-turn text environment with GRPO."""

    group_size: int = 4
    """episodes that start from one seed; divides --num-envs"""
    vf_coef: float = 0.0
    """there is no critic to train"""

    def __post_init__(self) -> None:
        if self.group_size < 2 or self.num_envs % self.group_size:
            raise UsageError("--group-size must be at least 2, and divide --num-envs.")


def collect(agent: ppo.Agent, pool: Pool, _: int) -> list[list[ppo.Turn]]:
    """Whole episodes, a group after a group."""
    args: Any = agent.args
    shape = (args.num_envs // args.group_size,)
    seeds = torch.randint(FIRST_VALIDATION_SEED, shape, generator=agent.rng, device=agent.device)
    tree, played = ppo.PrefixTree(), defaultdict[int, list[ppo.Turn]](list)

    def policy(episodes: list[Episode]) -> list[Message]:
        answers = agent.act(episodes, tree)
        for episode, (turn, _) in zip(episodes, answers, strict=True):
            played[id(episode)].append(turn)
        return [reply | {"logprob": turn.logprobs.sum().item()} for turn, reply in answers]

    episodes = pool.play_out(policy, seeds.repeat_interleave(args.group_size).tolist())
    for episode in episodes:
        for turn, reply in zip(played[id(episode)], episode.replies, strict=True):
            turn.reply, turn.reward = reply, reply["reward"]
    return [played[id(episode)] for episode in episodes]


def assign_advantages(trajectories: list[list[ppo.Turn]], args: Args, _: float = 0.0) -> None:
    """Every turn gets its episode's return, in standard deviations from its group's mean."""
    returns = np.array([sum(turn.reward for turn in own) for own in trajectories])
    returns = returns.reshape(-1, args.group_size)  # (groups, episodes)
    mean, std = returns.mean(1, keepdims=True), returns.std(1, keepdims=True)
    scores = (returns - mean) / (std + 1e-6)
    for trajectory, score in zip(trajectories, scores.flatten().tolist(), strict=True):
        for turn in trajectory:
            turn.advantage = turn.reply["advantage"] = score


def plan(args: Args) -> int:
    print(f"An iteration is {args.num_envs} whole episodes in groups of {args.group_size}.")
    return args.total_timesteps


if __name__ == "__main__":
    override(ppo, Args=Args, collect=collect, assign_advantages=assign_advantages, plan=plan)
    ppo.cli()
