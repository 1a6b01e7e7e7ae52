"""ScienceWorld: school science experiments in a simulated house, on a JVM."""

from typing import Any

from envs.adapters.base import CommandGame, State, one_of, require
from envs.contract import choose_task


class ScienceWorld(CommandGame):
    def __init__(
        self,
        task: str | list[str] = "find-living-thing",
        simplifications: str = "",
        max_steps: int = 100,
        eval_split: str = "test",
    ) -> None:
        super().__init__(max_steps)
        one_of("eval_split", eval_split, ["dev", "test"])
        self.game = require("scienceworld", "scienceworld", java=True).ScienceWorldEnv(envStepLimit=10**9)
        self.simplifications = simplifications
        training: list[tuple[str, int]] = []
        evaluation: list[tuple[int, str, int]] = []
        for name in [task] if isinstance(task, str) else task:
            self.game.load(one_of("task", name, self.game.get_task_names()), 0, simplifications)
            training += [(name, variation) for variation in self.game.get_variations_train()]
            unseen = getattr(self.game, f"get_variations_{eval_split}")()
            evaluation += [(rank, name, variation) for rank, variation in enumerate(unseen)]
        self.splits = training, [(name, variation) for _, name, variation in sorted(evaluation)]  # tasks take turns

    def begin(self, seed: int | None) -> State:
        self.variation = choose_task(seed, *self.splits)
        self.gold_path: list[str] = []
        self.game.load(*self.variation, self.simplifications)
        observation, info = self.game.reset()
        self.task = info["taskDesc"].removeprefix("Task Description:")
        return self._state(observation, info)

    def perform(self, command: str) -> State:
        observation, _, _, info = self.game.step(command)
        return self._state(observation, info)

    def _state(self, observation: str, info: dict[str, Any]) -> State:
        score, understood = info["score"], not observation.startswith("No known action")
        # A fatal mistake scores -100. Here it only takes back the progress that was paid.
        return State(observation, sorted(info["valid"]), max(score, 0) / 100, score >= 100, score < 0, understood)

    def expert_action(self) -> str:
        if not self.gold_path:  # slow to find, and only possible while loading
            self.game.load(*self.variation, self.simplifications, generateGoldPath=True)
            self.gold_path = self.game.get_gold_action_sequence()
            self.game.reset()
            for command in self.commands:
                self.game.step(command)
        return self.next_on(self.gold_path)

    def close(self) -> None:
        self.game.close()
