"""The speed benchmark's workloads, and its measurement. The peers' environment imports this too, so it needs little."""

import json
import random
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import psutil
import torch

RANK, RATE, STEPS = 16, 1e-5, 4  # of the adapter; and optimiser steps in an iteration's one epoch
RULES = (
    "You are playing blackjack against a dealer. Get closer to 21 than the dealer without going over. Number cards "
    "count their number, face cards ten, and an ace one or eleven. Reply with hit to draw or stick to stop."
)
NOUNS = "apple river stone cloud window garden paper market winter doctor bridge silver forest table music horse letter"
WORDS = f"{NOUNS} island coffee engine castle mirror summer pocket animal button desert finger hammer jacket".split()


@dataclass
class Workload:
    episodes: int  # in a batch of about 64 turns
    turns: int  # in an episode, at most
    observation: int  # tokens; 0 is Blackjack
    reply: int  # tokens, exactly: every contestant generates to the cap
    actions: int = 0  # listed, for scoring


WORKLOADS = {
    "blackjack": Workload(40, 12, 0, 4),
    "history": Workload(4, 16, 40, 8),
    "actions": Workload(64, 1, 200, 4, actions=30),
    "one-turn": Workload(64, 1, 16, 64),
    "history-4": Workload(2, 4, 40, 8),
    "history-40": Workload(2, 40, 40, 8),
}


class Game(gym.Env[str, str]):
    """It ignores the replies, so every contestant gets episodes of the same length. Each word is one token."""

    def __init__(self, name: str) -> None:
        self.workload = WORKLOADS[name]
        self.cards = None if self.workload.observation else gym.make("Blackjack-v1")
        self.system_prompt = RULES if self.cards else ""

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[str, dict[str, Any]]:
        self.rng, self.turn = random.Random(seed), 0
        self.hand: Any = self.cards.reset(seed=seed)[0] if self.cards else ()
        return self.observe(), {"instructions": self.system_prompt, "actions": self.actions()}

    def step(self, action: str) -> tuple[str, float, bool, bool, dict[str, Any]]:
        self.turn += 1
        reward: Any = self.rng.random()
        ended = self.turn == self.workload.turns
        if self.cards:
            self.hand, reward, ended, _, _ = self.cards.step(int(self.hand[0] < 17))
        return self.observe(), float(reward), ended, False, {"actions": self.actions()}

    def observe(self) -> str:
        if self.cards:
            return f"You have {self.hand[0]}{' with a usable ace' * self.hand[2]}. The dealer shows {self.hand[1]}."
        return self.words(self.workload.observation)

    def actions(self) -> list[str]:
        return ["hit", "stick"] if self.cards else [self.words(4) for _ in range(self.workload.actions)]

    def words(self, count: int) -> str:
        return " ".join(self.rng.choices(WORDS, k=count))


class Meter:
    """Made once the model is loaded. Counts tokens at the embedding, and samples the process's resident memory."""

    def __init__(self, model: Any) -> None:
        for weight in model.parameters():
            weight.detach().sum()  # mapped weights are not resident until they are read
        self.process, self.tokens, self.turns = psutil.Process(), 0, 0
        self.loaded = self.peak = self.process.memory_info().rss
        self.laps: list[dict[str, float]] = []
        model.get_input_embeddings().register_forward_pre_hook(self._count)
        threading.Thread(target=self._watch, daemon=True).start()
        self.started = time.perf_counter()

    def lap(self, **more: float) -> None:
        """End an iteration."""
        seconds, memory = time.perf_counter() - self.started, (self.peak - self.loaded) / 2**20
        self.laps.append(
            {"turns/s": self.turns / seconds, "tokens/turn": self.tokens / self.turns, "MB": memory} | more
        )
        self.tokens, self.turns, self.started = 0, 0, time.perf_counter()

    def _count(self, _: Any, inputs: tuple[torch.Tensor, ...]) -> None:
        self.tokens += inputs[0].numel()

    def _watch(self) -> None:
        while True:
            self.peak = max(self.peak, self.process.memory_info().rss)
            time.sleep(0.01)


def serve(contestants: dict[str, Callable[..., Meter]]) -> None:
    """Run the contestant that the command line's JSON names, and print its iterations as the last line."""
    settings = json.loads(sys.argv[1])
    print("\n" + json.dumps(contestants[settings.pop("contestant")](**settings).laps))
