"""This process's place among those that torchrun started. By default it is the only one.

A script supplies the transport, so that nothing here needs torch. Every process must call `join` at the same points.
"""

import os
import sys
from collections.abc import Callable, Iterable, Sequence
from itertools import chain
from typing import Any, TypeVar

import numpy as np

Item = TypeVar("Item")
rank, size = 0, 1
_all_gather: Callable[[list[Any], Any], object]


def connect(own_rank: int, processes: int, all_gather: Callable[[list[Any], Any], object]) -> None:
    global rank, size, _all_gather
    rank, size, _all_gather = own_rank, processes, all_gather
    if rank:
        sys.stdout = open(os.devnull, "w", encoding="utf-8")  # noqa: SIM115 (for the life of the process)


def join(items: Iterable[Item]) -> list[Item]:
    """The items of every process, in order of rank."""
    lists = [list(items)] * size
    if size > 1:
        _all_gather(lists, lists[0])
    return list(chain.from_iterable(lists))


def share(items: Sequence[Item]) -> list[Item]:
    """This process's part of items that all have. Joining the parts restores their order."""
    return list(items[len(items) * rank // size : len(items) * (rank + 1) // size])


def average(packs: list[dict[str, list[float]]]) -> dict[str, float]:
    """A minibatch's statistics from those of its packs, in all processes: means, and the largest log-ratio."""
    packs = join(packs)
    series = {name: [value for pack in packs for value in pack[name]] for name in packs[0]}
    return {name: float(np.max(own) if name == "log_ratio" else np.mean(own)) for name, own in series.items()}
