"""Small tasks worded as a user would at the first try. Their wording is never tuned.

Each `expert_action` is the best play, so it gives the best return.
"""

from typing import Any, ClassVar

import gymnasium as gym

Info = dict[str, Any]
Step = tuple[str, float, bool, bool, Info]


class Task(gym.Env[str, str]):
    """Counts the turns, and draws all luck from the seed."""

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[str, Info]:
        super().reset(seed=seed)
        self.turn = 0
        return self.begin()

    def step(self, action: str) -> Step:
        self.turn += 1
        return self.answer(action)

    def begin(self) -> tuple[str, Info]:
        raise NotImplementedError

    def answer(self, action: str) -> Step:
        raise NotImplementedError

    def pick(self, choices: Any) -> str:
        return str(self.np_random.choice(list(choices)))


class Trailhead(Task):
    """The first choice is paid three turns later, and the actions differ much in length."""

    GEAR: ClassVar = {
        "storm": "go",
        "heatwave": "fill two extra water bottles",
        "frost": "put on the woollen gloves",
    }

    def begin(self) -> tuple[str, Info]:
        self.weather = self.pick(self.GEAR)
        observation = f"The forecast says {self.weather}. The hike starts soon."
        return observation, {"actions": list(self.GEAR.values())}

    def answer(self, action: str) -> Step:
        if self.turn == 1:
            self.ready = action == self.GEAR[self.weather]
        done = self.turn == 4
        info = {"actions": ["walk", "rest"]}
        return f"You pass marker {self.turn}.", float(done and self.ready), done, False, info

    def expert_action(self) -> str:
        return "walk" if self.turn else self.GEAR[self.weather]


class Pennies(Trailhead):
    """Trailhead, paid in thousandths and with a cost for every turn."""

    def answer(self, action: str) -> Step:
        text, reward, terminated, truncated, info = super().answer(action)
        return text, (reward - 0.5) / 1000, terminated, truncated, info | {"success": reward > 0}


class Cellar(Task):
    """Looking costs a little and tells what to do. Paid out of 50."""

    RACKS: ClassVar = {
        "top rack": ["cider", "mead"],
        "middle rack": ["port", "sherry"],
        "bottom rack": ["stout", "lager"],
    }
    ACTIONS = ("read the label", "leave", *(f"put it on the {rack}" for rack in RACKS))

    def begin(self) -> tuple[str, Info]:
        self.rack = self.pick(self.RACKS)
        self.drink = self.pick(self.RACKS[self.rack])
        return "A dusty bottle has arrived.", {"actions": self.ACTIONS}

    def answer(self, action: str) -> Step:
        if action == "read the label":
            info = {"actions": self.ACTIONS}
            return f"The label says {self.drink}.", -2.0, False, self.turn == 4, info
        won = action == f"put it on the {self.rack}"
        return "You go upstairs.", 50.0 * won, True, False, {"success": won}

    def expert_action(self) -> str:
        return f"put it on the {self.rack}" if self.turn else "read the label"


class Errands(Task):
    """The listed actions change with every episode and every turn."""

    SHOPS: ClassVar = {
        "bakery": ["a loaf of rye bread", "buns", "a birthday cake"],
        "chemist": ["aspirin", "a box of plasters", "cough syrup"],
        "hardware shop": ["nails", "a tin of white paint", "sandpaper"],
        "post office": ["stamps", "a padded envelope", "parcel tape"],
        "greengrocer": ["leeks", "a bag of new potatoes", "plums"],
    }

    def begin(self) -> tuple[str, Info]:
        open_shops = [str(shop) for shop in self.np_random.permutation(list(self.SHOPS))[:3]]
        self.shop = self.pick(open_shops)
        self.item = self.pick(self.SHOPS[self.shop])
        actions = [f"walk to the {shop}" for shop in open_shops] + ["go home"]
        return f"Your neighbour asked you to fetch {self.item}.", {"actions": actions}

    def answer(self, action: str) -> Step:
        if self.turn == 1 and action != "go home":
            shop = action.removeprefix("walk to the ")
            actions = [f"buy {item}" for item in self.SHOPS[shop]] + ["leave"]
            return f"You are in the {shop}.", 0.0, False, False, {"actions": actions}
        return "You are back home.", 10.0 * (action == f"buy {self.item}"), True, False, {}

    def expert_action(self) -> str:
        return f"buy {self.item}" if self.turn else f"walk to the {self.shop}"


class Switchboard(Task):
    """30 actions, and nothing but the reward tells which one a caller needs."""

    DESKS: ClassVar = {
        "a refund": 17,
        "a lost password": 4,
        "a late delivery": 23,
        "a job opening": 30,
        "a broken heater": 11,
        "an unpaid invoice": 8,
    }

    def begin(self) -> tuple[str, Info]:
        self.topic = self.pick(self.DESKS)
        actions = [f"transfer to desk {number}" for number in range(1, 31)]
        return f"Someone is calling about {self.topic}.", {"actions": actions}

    def answer(self, action: str) -> Step:
        return "The line goes quiet.", float(action == self.expert_action()), True, False, {}

    def expert_action(self) -> str:
        return f"transfer to desk {self.DESKS[self.topic]}"


class Lift(Task):
    """Every turn costs 1, and nothing is ever paid."""

    history_turns = 0
    ACTIONS = ("go up one floor", "go down one floor", "open the doors", "wait")

    def begin(self) -> tuple[str, Info]:
        self.floor, self.wanted = self.np_random.integers(1, 6, 2).tolist()
        return self.observe(), {"actions": self.ACTIONS}

    def answer(self, action: str) -> Step:
        move = (action == "go up one floor") - (action == "go down one floor")
        self.floor = min(max(self.floor + move, 1), 5)
        arrived = action == "open the doors" and self.floor == self.wanted
        info = {"actions": self.ACTIONS, "success": arrived}
        return self.observe(), -1.0, arrived, self.turn == 15, info

    def observe(self) -> str:
        return f"The lift is on floor {self.floor}. The passenger wants floor {self.wanted}."

    def expert_action(self) -> str:
        if self.floor == self.wanted:
            return "open the doors"
        return "go up one floor" if self.floor < self.wanted else "go down one floor"


class Fishing(Task):
    """Luck in the reward: the right bait catches 6 times in 10 and the others 3, of any weight."""

    BAITS: ClassVar = {
        "muddy": "use a worm",
        "clear": "tie on the small silver spinner",
        "weedy": "try bread",
    }

    def begin(self) -> tuple[str, Info]:
        self.water = self.pick(self.BAITS)
        return f"The water is {self.water} today.", {"actions": list(self.BAITS.values())}

    def answer(self, action: str) -> Step:
        caught = self.np_random.random() < (0.6 if action == self.expert_action() else 0.3)
        grams = int(self.np_random.integers(200, 800)) * caught
        text = "You land a fish." if caught else "Nothing bites."
        return text, float(grams), self.turn == 3, False, {"actions": list(self.BAITS.values())}

    def expert_action(self) -> str:
        return self.BAITS[self.water]


class Greenhouse(Task):
    """30 choices, all of which count, and one reward after the last."""

    history_turns = 0
    CARE: ClassVar = {"dry": "water the plants", "soggy": "open the vents", "fine": "do nothing"}

    def begin(self) -> tuple[str, Info]:
        self.tomatoes = 0
        return self.observe(), {"actions": list(self.CARE.values())}

    def answer(self, action: str) -> Step:
        self.tomatoes += action == self.expert_action()
        if self.turn == 30:
            return "Harvest time.", self.tomatoes, True, False, {"success": self.tomatoes >= 27}
        return self.observe(), 0.0, False, False, {"actions": list(self.CARE.values())}

    def observe(self) -> str:
        self.soil = self.pick(self.CARE)
        return f"Day {self.turn + 1}. There are {self.tomatoes} tomatoes. The soil is {self.soil}."

    def expert_action(self) -> str:
        return self.CARE[self.soil]


class Cheese(Task):
    """A little now, or five times as much after 30 turns."""

    history_turns = 0

    def begin(self) -> tuple[str, Info]:
        actions = ["sell it fresh", "put it in the cave to ripen"]
        return "You have made a cheese.", {"actions": actions}

    def answer(self, action: str) -> Step:
        if action == "sell it fresh":
            return "It sells for 4 pounds.", 4.0, True, False, {"success": False}
        if self.turn == 30:
            return "It sells for 20 pounds.", 20.0, True, False, {"success": True}
        info = {"actions": ["turn it over", "brush the rind"]}
        return f"The cheese has been in the cave for {self.turn} days.", 0.0, False, False, info

    def expert_action(self) -> str:
        return "turn it over" if self.turn else "put it in the cave to ripen"


class Helpdesk(Task):
    """The right fix depends on the answers to two questions, each of which costs a little."""

    QUESTIONS = ("ask if the light is on", "ask if it makes a noise")
    FIXES: ClassVar = {
        (True, True): "clear the paper jam",
        (True, False): "reinstall the driver",
        (False, True): "send an engineer",
        (False, False): "plug it in",
    }

    def begin(self) -> tuple[str, Info]:
        self.light, self.noise = (self.np_random.random(2) < 0.5).tolist()
        self.info = {"actions": [*self.QUESTIONS, *self.FIXES.values()]}
        return "A customer says their printer does not work.", self.info

    def answer(self, action: str) -> Step:
        if action not in self.QUESTIONS:
            fixed = action == self.FIXES[self.light, self.noise]
            return "The customer hangs up.", 5.0 * fixed, True, False, {"success": fixed}
        if action == self.QUESTIONS[0]:
            text = "Yes, the light is on." if self.light else "No, the light is off."
        else:
            text = "It is making a grinding noise." if self.noise else "It is silent."
        return text, -0.1, False, self.turn == 6, self.info

    def expert_action(self) -> str:
        return self.QUESTIONS[self.turn] if self.turn < 2 else self.FIXES[self.light, self.noise]
