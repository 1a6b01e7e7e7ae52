"""How much faster slow environments run in worker processes: python benchmarks/workers.py"""

import time
from contextlib import closing
from typing import Any

import gymnasium as gym

from envs import Pool

ENVIRONMENTS, STEPS, SECONDS_A_STEP = 16, 20, 0.1


class Sleepy(gym.Env[str, str]):
    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[str, dict[str, Any]]:
        self.turns_left = 1 + (seed or 0) % 7
        return "Awake.", {}

    def step(self, action: str) -> tuple[str, float, bool, bool, dict[str, Any]]:
        time.sleep(SECONDS_A_STEP)
        self.turns_left -= 1
        return "Slept.", 0.0, self.turns_left == 0, False, {}


def turns_a_second(workers: int) -> float:
    started = time.perf_counter()
    with closing(Pool(f"{__file__}:Sleepy", {}, ENVIRONMENTS, seed=1, workers=workers)) as pool:
        ready = time.perf_counter()
        for _ in range(STEPS):
            pool.step([{"content": "wait"}] * ENVIRONMENTS)
        speed = ENVIRONMENTS * STEPS / (time.perf_counter() - ready)
    print(f"{workers:2} workers: {speed:.1f} turns a second, after {ready - started:.1f} seconds to start")
    return speed


if __name__ == "__main__":
    print(f"{turns_a_second(ENVIRONMENTS) / turns_a_second(0):.1f} times faster")
