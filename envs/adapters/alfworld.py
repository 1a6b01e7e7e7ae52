"""ALFWorld: household tasks in text, from the games in ALFWORLD_DATA."""

import json
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from envs.adapters.base import CommandGame, State, require
from envs.contract import choose_task
from envs.errors import UsageError

TASK = re.compile(r'Your task is to: [^"\n]*')


class ALFWorld(CommandGame):
    def __init__(
        self, train_split: str = "train", eval_split: str = "valid_unseen", task_type: str = "", max_steps: int = 50
    ) -> None:
        super().__init__(max_steps)
        self.package = require("alfworld.agents.environment.alfred_tw_env", "alfworld")
        self.logic = Path(require("alfworld", "alfworld").BUILTIN_DATA_PATH)
        self.splits = _games("train_split", train_split, task_type), _games("eval_split", eval_split, task_type)
        facts = self.package.textworld.EnvInfos(facts=True)  # for the expert
        # One engine plays every game, since each new one leaks 34 MB.
        self.game = self.package.AlfredDemangler(require("textworld.envs", "alfworld").PddlEnv(facts))

    def begin(self, seed: int | None) -> State:
        file = choose_task(seed, *self.splits)
        stored = json.loads(file.read_bytes())
        self.task = TASK.findall(stored["grammar"])[0]
        # Older files word their commands in a way that the package's expert does not, so take the package's rules.
        grammar = TASK.sub("", (self.logic / "alfred.twl2").read_text("utf-8"))
        domain = (self.logic / "alfred.pddl").read_text("utf-8")
        problem = file.with_name("initial_state.pddl").read_text("utf-8")
        self.game.load({"pddl_domain": domain, "grammar": grammar, "pddl_problem": problem})
        self.view = self.game.reset()
        self.expert, self.advice = self.package.HandCodedTWAgent(max_steps=200), {0: "look"}
        self.expert.reset(str(file))
        self.expert.observe(self.view.feedback)
        return self._state(self.view.feedback.split("=-", 1)[-1], understood=True)  # without the welcome banner

    def perform(self, command: str) -> State:
        self.view = self.game.step(command)[0]
        return self._state(self.view.feedback, understood=command in self.state.actions)

    def _state(self, observation: str, understood: bool) -> State:
        won: Any = self.view["won"]
        return State(observation, self.view["admissible_commands"], float(won), bool(won), False, understood)

    def expert_action(self) -> str:
        """The package's scripted player, which searches as an agent must. Ask it at every turn."""
        turn = len(self.commands)
        if turn not in self.advice:
            self.advice[turn] = "look"
            with suppress(self.package.HandCodedAgentTimeout):
                self.advice[turn] = self.expert.act(self.view, 0, False, self.commands[-1])
        return self.advice[turn] if self.advice[turn] in self.state.actions else "look"


def _games(setting: str, split: str, task_type: str) -> list[Path]:
    root = Path(os.environ["ALFWORLD_DATA"], "json_2.1.1")  # importing the package gives this a default
    files = sorted((root / split).glob(f"{task_type}*/*/game.tw-pddl"))
    supported = [file for file in files if not re.search("movable|Sliced", file.parents[1].name)]
    games = [file for file in supported if re.search(rb'"solvable":\s*true', file.read_bytes())]
    if not games:
        present = ", ".join(sorted(folder.name for folder in root.glob("*"))) or "none"
        raise UsageError(
            f"There are no games in {root / split}{f' of type {task_type}' * bool(task_type)}. Run alfworld-download, "
            f"set ALFWORLD_DATA, or choose another {setting} in --env-kwargs. Splits there: {present}."
        )
    return games
