"""The games of GEM (gem-llm), such as Sudoku, Mastermind and Minesweeper."""

from typing import Any

import gymnasium as gym

from envs.adapters.base import one_of, require
from envs.parsing import command_in

FORMAT_ERROR_REWARD = -0.1


class Gem(gym.Env[str, str]):
    """Rewards and endings are the game's own. Its turn limit is a stated rule and pays partial credit, so the game
    sets both flags there, and that counts as termination."""

    def __init__(self, game: str = "GuessTheNumber-v0-easy", **settings: Any) -> None:
        registry = require("gem.envs.registration", "gem")
        names = [name.removeprefix("game:") for name in registry.ENV_REGISTRY if name.startswith("game:")]
        self.game = registry.make("game:" + one_of("game", game.removeprefix("game:"), names), **settings)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[str, dict[str, Any]]:
        rules, info = self.game.reset(seed)
        board = info.get("suffix", "").strip()
        return (board, {"instructions": rules.strip()}) if board else (rules.strip(), {})

    def step(self, action: str) -> tuple[str, float, bool, bool, dict[str, Any]]:
        boxed = action if "\\boxed{" in action else f"\\boxed{{{command_in(action, [])}}}"
        observation, reward, terminated, truncated, info = self.game.step(boxed)
        board = "" if terminated or truncated else info.get("suffix", "")
        # Losses earn partial credit, so the reward does not tell a win.
        verdict = {"success": observation.startswith("Congratulations"), "invalid": reward == FORMAT_ERROR_REWARD}
        return f"{observation}\n{board}".strip(), float(reward), terminated, truncated, verdict
