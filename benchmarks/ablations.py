"""ppo_multiturn.py without one of its parts. learning.py has a row for each.

python benchmarks/ablations.py --without barrier --env-id benchmarks/first_try_tasks.py:Trailhead
"""

from dataclasses import dataclass
from typing import Any, Literal

from torch import Tensor

import ppo_multiturn as ppo
from envs import override
from envs.run import settings

calibrate = ppo.calibrate


@dataclass
class Args(ppo.Args):
    without: Literal["barrier", "standard-states", "critic-steps", "return-units"] = "barrier"


def entropy_bonus(logprobs: Tensor, entropies: Tensor, scoring: bool) -> Tensor:
    return entropies.sum()


def calibrate_returns_alone(critic: ppo.Critic, states: Tensor, returns: Any) -> None:
    calibrate(critic, states, returns)
    critic.state_mean.fill_(0)
    critic.state_std.fill_(1)


def calibrate_states_alone(critic: ppo.Critic, states: Tensor, returns: Any) -> None:
    calibrate(critic, states, returns)
    critic.return_mean.fill_(0)
    critic.return_std.fill_(1)


PIECES: dict[str, dict[str, Any]] = {
    "barrier": {"exploration_bonus": entropy_bonus},
    "standard-states": {"calibrate": calibrate_returns_alone},
    "critic-steps": {"CRITIC_STEPS": 1},
    "return-units": {"calibrate": calibrate_states_alone},
}

if __name__ == "__main__":
    override(ppo, Args=Args, **PIECES[settings.parse(Args).without])
    ppo.cli()
