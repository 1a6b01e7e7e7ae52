"""Words for a gymnasium environment that has none: a describing function and a name for each action.

python -m envs check --env-id examples/cartpole.py:cartpole
ppo-multiturn --env-id examples/cartpole.py:cartpole
"""

from collections.abc import Sequence

import gymnasium as gym

from envs import Described


def describe(observation: Sequence[float]) -> str:
    _, _, angle, spin = observation
    return f"The pole leans {'right' if angle > 0 else 'left'} and is falling {'right' if spin > 0 else 'left'}."


def cartpole(max_steps: int = 50) -> Described:
    return Described(
        gym.make("CartPole-v1", max_episode_steps=max_steps),
        describe,
        actions=["left", "right"],
        instructions="Push the cart left or right to keep the pole up.",
        success=lambda reward, terminated: not terminated,  # it lasted until the time limit
    )
