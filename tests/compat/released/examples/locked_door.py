"""An environment to copy. Find the key, then open the door.

python -m envs play --env-id examples/locked_door.py:LockedDoor
python -m envs check --env-id examples/locked_door.py:LockedDoor
ppo-multiturn --env-id examples/locked_door.py:LockedDoor
"""

from typing import Any

import gymnasium as gym

from envs import match_action

PLACES = ["mat", "pot", "box", "shelf"]
ACTIONS = [f"search {place}" for place in PLACES] + ["open door"]


class LockedDoor(gym.Env[str, str]):
    history_turns = 0  # optional: each observation says all there is to know, so the model needs no earlier ones

    def __init__(self, max_turns: int = 4) -> None:  # set with --env-kwargs '{"max_turns": 6}'
        self.max_turns = max_turns

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[str, dict[str, Any]]:
        super().reset(seed=seed)  # seeds self.np_random; evaluation and --resume need all randomness to come from it
        self.hiding_place, self.has_key, self.turns = str(self.np_random.choice(PLACES)), False, 0
        # Both keys are optional. With `actions` the policy chooses among them; without, it writes free text.
        return self.observe(), {"instructions": "Find the key, then open the door.", "actions": ACTIONS}

    def step(self, action: str) -> tuple[str, float, bool, bool, dict[str, Any]]:
        choice = match_action(action, ACTIONS)  # also understands "Thought: ... Action: search pot"
        self.turns += 1
        self.has_key = self.has_key or choice == f"search {self.hiding_place}"
        escaped = self.has_key and choice == "open door"  # terminated: the task is over
        out_of_time = self.turns >= self.max_turns  # truncated: it was cut short
        info = {"actions": ACTIONS, "invalid": choice is None, "success": escaped}
        return "You are out." if escaped else self.observe(), float(escaped), escaped, out_of_time, info

    def observe(self) -> str:
        return "You hold the key." if self.has_key else f"Something glints near the {self.hiding_place}."

    def expert_action(self) -> str:  # optional: gives a baseline, and logs to clone
        return "open door" if self.has_key else f"search {self.hiding_place}"
