"""An episode, and the JSON line that logs it."""

from dataclasses import dataclass
from typing import Any

FORMAT_VERSION = 1

# `role` and `content`; an assistant's message also has `reward` and may have `logprob`, `actions` and `invalid`.
Message = dict[str, Any]
Record = dict[str, Any]  # an episode as a line of a log holds it


@dataclass
class Episode:
    """A conversation: optional instructions, then observations (user) and replies (assistant) in turn."""

    seed: int
    messages: list[Message]
    actions: list[str]  # admissible now
    terminated: bool = False
    truncated: bool = False
    success: bool = False
    history_turns: int | None = None  # what the environment asks for, so that a log alone gives a sensible run

    @property
    def done(self) -> bool:
        return self.terminated or self.truncated

    @property
    def replies(self) -> list[Message]:
        return [message for message in self.messages if message["role"] == "assistant"]

    @property
    def reward(self) -> float:
        return float(sum(reply["reward"] for reply in self.replies))

    def record(self) -> Record:
        """One line of an episode log."""
        return {
            "format_version": FORMAT_VERSION,
            "seed": self.seed,
            "reward": self.reward,
            "success": self.success,
            "terminated": self.terminated,
            "truncated": self.truncated,
            **({} if self.history_turns is None else {"history_turns": self.history_turns}),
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
