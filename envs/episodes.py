"""An episode, and the JSON line that logs it."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any, NamedTuple

FORMAT_VERSION = 1
MAX_EPISODE_TURNS = 1000  # truncates an episode that would never end, unless its environment states a higher limit

# `role` and `content`; an assistant's message also has `reward` and may have `logprob`, `actions` and `invalid`.
Message = dict[str, Any]
Record = dict[str, Any]  # an episode as a line of a log holds it
Tool = dict[str, Any]  # a JSON schema


class Step(NamedTuple):
    """An environment's answer to a reply."""

    observation: str
    reward: float
    terminated: bool
    truncated: bool
    actions: list[str]
    invalid: bool = False
    success: bool | None = None
    role: str = "user"  # or "tool"


@dataclass
class Episode:
    """A conversation: optional instructions, then observations (user or tool) and replies (assistant) in turn."""

    seed: int
    messages: list[Message]
    actions: list[str]  # admissible now
    terminated: bool = False
    truncated: bool = False
    success: bool = False
    history_turns: int | None = None  # what the environment asks for, so that a log alone gives a sensible run
    max_turns: int = MAX_EPISODE_TURNS
    failure: str | None = None  # the traceback of an environment that did not answer the last reply
    tools: list[Tool] = field(default_factory=list)

    @property
    def done(self) -> bool:
        return self.terminated or self.truncated

    @property
    def replies(self) -> list[Message]:
        return [message for message in self.messages if message["role"] == "assistant"]

    @property
    def reward(self) -> float:
        return float(sum(reply["reward"] for reply in self.replies))

    def add(self, reply: Message, step: Step) -> None:
        message = {"role": "assistant", **reply, "reward": step.reward} | ({"invalid": True} if step.invalid else {})
        self.messages += [message, {"role": step.role, "content": step.observation}]
        self.actions, self.terminated = step.actions, step.terminated
        self.truncated = not step.terminated and (step.truncated or len(self.messages) > 2 * self.max_turns)
        if self.done:
            self.success = self.reward > 0 if step.success is None else step.success

    def fail(self, reply: Message, failure: str) -> None:
        """End as truncated, with nothing changed: the reply is neither blamed nor rewarded for the failure."""
        last = self.messages[-1]
        self.add(reply, Step(last["content"], 0.0, False, True, self.actions, success=False, role=last["role"]))
        self.failure = failure

    def record(self) -> Record:
        """One line of an episode log."""
        optional = {"history_turns": self.history_turns, "failure": self.failure, "tools": self.tools or None}
        return {
            "format_version": FORMAT_VERSION,
            "seed": self.seed,
            "reward": self.reward,
            "success": self.success,
            "terminated": self.terminated,
            "truncated": self.truncated,
            **{key: value for key, value in optional.items() if value is not None},
            "messages": self.messages,
        }


def summarize(groups: list[list[Episode]]) -> dict[str, float]:
    """Success rate, return and length, with equal weight for each group of finished episodes."""
    totals = {"success_rate": 0.0, "mean_return": 0.0, "mean_length": 0.0}
    for group in groups:
        totals["success_rate"] += sum(episode.success for episode in group) / len(group)
        totals["mean_return"] += sum(episode.reward for episode in group) / len(group)
        totals["mean_length"] += sum(len(episode.replies) for episode in group) / len(group)
    return {name: total / len(groups) for name, total in totals.items()}


def same_replies(episodes: list[Episode]) -> float | None:
    """The largest share of episodes that gave one sequence of replies, although they read different things."""
    readings = defaultdict(list)
    for episode in episodes:
        replies = tuple(reply["content"] for reply in episode.replies)
        readings[replies].append(tuple(message["content"] for message in episode.messages[:-1]))
    shares = [len(own) / len(episodes) for own in readings.values() if len(set(own)) > 1]
    return max(shares, default=0.0) if episodes else None
