"""A tool task: look up a parcel, then the depot that it names, then answer. docs/tutorial.md trains on it.

python -m envs play --env-id examples/parcels.py:Parcels
"""

import json
import random
from typing import Any

import gymnasium as gym

from envs import choose_task, find_call

CITIES = ["Oslo", "Lima", "Rome", "Cairo", "Delhi", "Paris", "Tokyo", "Quito", "Dakar", "Hanoi", "Perth", "Riga"]
DAYS = ["Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday"]
NUMBERS = random.Random(0).sample(range(10, 100), 90)
TRAINING, EVALUATION = NUMBERS[:70], NUMBERS[70:]  # evaluation shares no parcel and no depot with training


def tool(name: str, description: str, argument: str) -> dict[str, Any]:
    parameters = {"type": "object", "properties": {argument: {"type": "string"}}}
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}


TOOLS = [tool("find", "Read a record.", "id"), tool("answer", "End the task.", "text")]


class Parcels(gym.Env[str, str]):
    """`slips` is how often the scripted player follows the wrong field, at each of its two chances."""

    max_new_tokens = 40

    def __init__(self, slips: float = 0.3) -> None:
        self.slips = slips

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[str, dict[str, Any]]:
        self.rng = rng = random.Random(seed)
        parcel, *depots = rng.sample(choose_task(seed, [TRAINING], [EVALUATION]), 3)
        self.parcel, cities, days = f"P{parcel}", rng.sample(CITIES, 2), rng.sample(DAYS, 2)
        self.records = {f"D{n}": {"city": c, "day": d} for n, c, d in zip(depots, cities, days, strict=True)}
        self.records[self.parcel] = dict(zip(["source", "target"], self.records, strict=True))
        self.end, self.field = rng.choice(["source", "target"]), rng.choice(["city", "day"])
        self.found: dict[str, str] = {}
        self.turns = 0
        question = f"What is the {self.field} of the {self.end} of {self.parcel}?"
        return question, {"instructions": "Think, then call one tool.", "tools": TOOLS}

    def step(self, action: str) -> tuple[str, float, bool, bool, dict[str, Any]]:
        name, arguments = find_call(action) or ("", {})
        self.turns += 1
        if name == "answer" and "text" in arguments:
            right = arguments["text"] == self.records[self.records[self.parcel][self.end]][self.field]
            return "Right." if right else "Wrong.", float(right), True, False, {}
        if name != "find" or "id" not in arguments:
            return "That was no call of find or answer.", 0.0, self.turns == 4, False, {"invalid": True}
        self.found = self.records.get(str(arguments["id"]), {})
        # Four turns are a rule of the task, so running out of them terminates it.
        return json.dumps(self.found or {"error": "no such record"}), 0.0, self.turns == 4, False, {"role": "tool"}

    def expert_action(self) -> str:
        if not self.found:
            return say("parcel", "find", id=self.parcel)
        wanted = self.end if self.end in self.found else self.field
        field = next(other for other in self.found if other != wanted) if self.rng.random() < self.slips else wanted
        value = self.found[field]
        return say(field, "find", id=value) if value in self.records else say(field, "answer", text=value)


def say(need: str, name: str, **arguments: str) -> str:
    return f"Thought: I need the {need}.\nAction: {json.dumps({'name': name, 'arguments': arguments})}"
