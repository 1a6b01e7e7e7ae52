"""The mix of BabyAI missions that GLAM trains on, and its held-out ones: https://arxiv.org/abs/2302.02662"""

from typing import Any

from minigrid.envs.babyai.core import verifier
from minigrid.envs.babyai.core.roomgrid_level import RejectSampling, RoomGridLevel

HELD_OUT = ("yellow box", "red key", "green ball", "red door", "grey door")
MIX = ("go to", "pick up", "put next to", "pick up then go to", "unlock")
KINDS = {"train": MIX, "unseen-objects": MIX, "unseen-composition": ("pick up then pick up",)}
DISTRACTORS = 8


class MixedMissions(RoomGridLevel):
    """One room with distractors. To unlock, it also has a locked door and its key.

    Training missions never name a held-out object, though one may lie in the room. "unseen-objects" names only those.
    """

    instrs: verifier.Instr

    def __init__(self, missions: str = "train", **kwargs: Any) -> None:
        if missions not in KINDS:
            raise ValueError(f"missions must be one of {', '.join(KINDS)}")
        self.missions = missions
        super().__init__(room_size=8, num_rows=1, num_cols=2, **kwargs)  # the second room is what the door locks

    def reset(self, **kwargs: Any) -> Any:
        self.kind: str | None = None
        result = super().reset(**kwargs)
        if not self.fixed_max_steps and self.kind != "unlock":
            self.max_steps //= 2  # minigrid allows time for both rooms
        return result

    def gen_mission(self) -> None:
        self.kind = self.kind or self._rand_elem(KINDS[self.missions])  # a rejected layout must not change the mix
        first, second = (self._name(["key", "ball", "box"]) for _ in range(2))
        things = [first] if self.kind in ("go to", "pick up") else [first, second]
        if self.kind == "unlock":
            door = self._name(["door"])
            self.add_door(0, 0, door_idx=0, color=door.color, locked=True)
            things = [verifier.ObjDesc("key", door.color)]
        elif len(things) == 2 and repr(first) == repr(second):
            raise RejectSampling("the two objects are alike")

        for thing in things:
            self.add_object(0, 0, thing.type, thing.color)
        self.add_distractors(0, 0, DISTRACTORS, all_unique=False)
        self.place_agent(0, 0)
        self.check_objs_reachable()

        if self.kind == "unlock":
            self.instrs = verifier.OpenInstr(door)
        elif self.kind == "go to":
            self.instrs = verifier.GoToInstr(first)
        elif self.kind == "pick up":
            self.instrs = verifier.PickupInstr(first)
        elif self.kind == "put next to":
            self.instrs = verifier.PutNextInstr(first, second)
        else:
            earlier = verifier.PickupInstr(first)
            later = verifier.GoToInstr(second) if self.kind == "pick up then go to" else verifier.PickupInstr(second)
            in_order = self._rand_bool()
            self.instrs = verifier.BeforeInstr(earlier, later) if in_order else verifier.AfterInstr(later, earlier)

    def _name(self, types: list[str]) -> Any:
        """An object that these missions may name."""
        while True:
            colour, kind = self._rand_color(), self._rand_elem(types)
            if (f"{colour} {kind}" in HELD_OUT) == (self.missions == "unseen-objects"):
                return verifier.ObjDesc(kind, colour)
