"""TextWorldExpress: fast, generated text games on a JVM."""

from typing import Any

from envs.adapters.base import CommandGame, State, one_of, require
from envs.contract import choose_task


class TextWorldExpress(CommandGame):
    def __init__(self, game: str = "coin", params: str = "", max_steps: int = 50, eval_split: str = "test") -> None:
        super().__init__(max_steps)
        one_of("eval_split", eval_split, ["dev", "test"])
        package = require("textworld_express", "textworld-express", java=True)
        self.game = package.TextWorldExpressEnv(envStepLimit=10**9)  # its own limit would look like the game's end
        self.game.load(one_of("game", game, self.game.getGameNames()), params)
        self.splits = [[(fold, seed) for seed in self._seeds(fold)] for fold in ("train", eval_split)]

    def _seeds(self, fold: str) -> list[int]:
        seeds = getattr(self.game.server, f"getSeeds{fold.title()}")()
        return [int(seed) for seed in str(seeds).strip("[]").split(",")]  # one call, where iterating makes one a seed

    def begin(self, seed: int | None) -> State:
        fold, game_seed = choose_task(seed, *self.splits)
        _, info = self.game.reset(seed=game_seed, gameFold=fold, generateGoldPath=True)
        self.task = info["taskDescription"]
        return self._state(info, understood=True)

    def perform(self, command: str) -> State:
        observation, _, _, info = self.game.step(command)
        return self._state(info | {"observation": observation}, understood=command in self.state.actions)

    def _state(self, info: dict[str, Any], understood: bool) -> State:
        won, score = info["tasksuccess"] or info["score"] >= 1, min(max(info["score"], 0.0), 1.0)
        return State(info["observation"], sorted(info["validActions"]), score, won, info["taskfailure"], understood)

    def expert_action(self) -> str:
        return self.next_on(self.game.getGoldActionSequence())

    def close(self) -> None:
        self.game.close()
