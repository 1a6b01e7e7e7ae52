"""Gymnasium's Blackjack, FrozenLake and Taxi in words."""

from typing import Any, ClassVar

import gymnasium as gym

from envs.games.worded import Worded


class Blackjack(Worded):
    """A reply that names no action forfeits the hand."""

    actions = ("stick", "hit")
    synonyms: ClassVar = {"stand": "stick", "stay": "stick"}
    instructions = "Play blackjack: end closer to 21 than the dealer without going over. Reply hit or stick."

    def describe(self, observation: tuple[int, int, int]) -> str:
        total, dealer, usable_ace = observation
        ace = " with an ace counted as 11" if usable_ace else ""
        return f"The dealer shows {'an ace' if dealer == 1 else dealer}. You have {total}{ace}."

    def pass_turn(self) -> tuple[float, bool, bool]:
        return -1.0, True, False


class FrozenLake(Worded):
    """A reply that names no action stays in place and uses up a step."""

    actions = ("left", "down", "right", "up")
    TILES: ClassVar = {b"S": "ice", b"F": "ice", b"H": "hole", b"G": "goal"}

    def __init__(self, game: gym.Env[Any, Any]) -> None:
        super().__init__(game)
        self.tiles = {
            (row, column): self.TILES[tile]
            for row, line in enumerate(self.inner.desc, 1)
            for column, tile in enumerate(line, 1)
        }
        goals = " or ".join(f"row {r}, column {c}" for (r, c), tile in self.tiles.items() if tile == "goal")
        slippery = any(0 < outcome[0] < 1 for moves in self.inner.P.values() for outcome in moves[0])
        self.instructions = (
            f"Cross the frozen lake to the goal at {goals} and avoid the holes. "
            f"{'You may slip sideways. ' if slippery else ''}Reply left, down, right or up."
        )

    def describe(self, observation: int) -> str:
        row, column = (index + 1 for index in divmod(int(observation), self.inner.ncol))
        neighbours = [(row, column - 1), (row + 1, column), (row, column + 1), (row - 1, column)]
        around = [f"{way}: {self.tiles.get(cell, 'edge')}" for way, cell in zip(self.actions, neighbours, strict=True)]
        return f"You are at row {row}, column {column} ({self.tiles[row, column]}). To the {', '.join(around)}."

    def is_success(self, reward: float, terminated: bool) -> bool:
        return bool(self.inner.desc.flat[self.observation] == b"G")


class Taxi(Worded):
    """A reply that names no action stays in place and costs 1, like any step."""

    actions = ("south", "north", "east", "west", "pickup", "dropoff")
    synonyms: ClassVar = {"pick up": "pickup", "drop off": "dropoff", "drop": "dropoff"}
    instructions = (
        "Drive to the passenger, pick them up, and drop them off at their destination. "
        "Reply south, north, east, west, pickup or dropoff."
    )

    def describe(self, observation: int) -> str:
        row, column, passenger, destination = self.inner.decode(observation)

        def place(stop: int) -> str:
            south, east = self.inner.locs[stop][0] - row, self.inner.locs[stop][1] - column
            offsets = {"south": south, "north": -south, "east": east, "west": -east}
            return " ".join(f"{steps} {way}" for way, steps in offsets.items() if steps > 0) or "here"

        can_go = self.inner.action_mask(observation)
        walls = ", ".join(way for index, way in enumerate(self.actions[:4]) if not can_go[index]) or "none"
        return (
            f"The taxi is at row {row + 1}, column {column + 1}. Walls: {walls}. "
            f"The passenger is {'in the taxi' if passenger == 4 else place(passenger)}. "
            f"The destination is {place(destination)}."
        )

    def pass_turn(self) -> tuple[float, bool, bool]:
        return -1.0, False, False
