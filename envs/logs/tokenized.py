"""Walk a log through a script's tokeniser: count what comes out, split it for training, or show it."""

import json
import re
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, Generic, Protocol, TypeVar

from tqdm import tqdm

from envs.episodes import Record
from envs.errors import UsageError, warn
from envs.logs.log import Log, is_trained
from envs.pool import ranks


class TokenizedTurn(Protocol):
    context: tuple[int, ...]
    candidates: tuple[tuple[int, ...], ...]
    taken: slice
    overflowed: bool
    shortened: bool
    logprobs: Any
    value: float
    advantage: float


Turn = TypeVar("Turn", bound=TokenizedTurn)
SAMPLES = 2  # as many as the report shows of one pass
COUNTS = ("context_tokens", "trained_tokens", "overflow_turns", "skipped_turns", "cut_observations")


@dataclass
class Split(Generic[Turn]):
    """Episodes, each a list of turns."""

    train: list[list[Turn]]
    held_out: list[list[Turn]]
    samples: list[tuple[Record, list[Turn]]] = field(default_factory=list)  # held out, to follow through the run

    def transcripts(self, label: str) -> Iterator[Record]:
        """The samples, with what the policy and the critic now make of each turn."""
        for episode, turns in self.samples:
            for reply, turn in zip(filter(is_trained, episode["messages"]), turns, strict=True):
                reply |= {"logprob": float(turn.logprobs.sum()), "value": turn.value, "advantage": turn.advantage}
            yield episode | {"label": f"held out, after {label}"}


def split(log: Log, tokenize: Callable[[Record], list[Turn]], share: float, seed: int) -> Split[Turn]:
    data, held_out = Split[Turn]([], []), log.held_out(share, seed)
    ids: dict[int, int] = {}  # one object for each id makes a context a fifth of the size
    for number, turns in enumerate(_walk(log, tokenize, Counter())):
        if number in held_out and len(data.samples) < SAMPLES:
            episode = json.loads(log.lines[number])
            data.samples += [(episode, turns)] if len(turns) == sum(map(is_trained, episode["messages"])) else []
        for turn in turns:
            turn.context = tuple(map(ids.setdefault, turn.context, turn.context))
        if turns:
            (data.held_out if number in held_out else data.train).append(turns)
    data = data if data.train else Split(data.held_out, [])
    print(f"Training on {sum(map(len, data.train)):,} turns, with {len(data.held_out):,} episodes held out.")
    return data


def dry_run(log: Log, tokenize: Callable[[Record], list[Turn]], decode: Callable[..., str]) -> dict[str, Any]:
    """Print the first episode as the model will read it, and then the counts of the whole log as JSON."""
    counts = Counter(dict.fromkeys(COUNTS, 0))
    first: list[Turn] = []
    for turns in _walk(log, tokenize, counts):
        first = first or turns
    opening, closing = ("\033[1;32m[[", "]]\033[0m") if sys.stdout.isatty() else ("[[", "]]")
    print("One episode as the model reads it. The trained text is in [[double brackets]].\n")
    shown: tuple[int, ...] = ()
    for turn in first:
        if turn.context[: len(shown)] != shown:
            print("\n\n--- the next turn's context ---")
            shown = ()
        reply = turn.candidates[turn.taken][0]
        texts = [_harmless(decode(tokens)) for tokens in (turn.context[len(shown) :], reply)]
        print(texts[0], opening, texts[1], closing, sep="", end="")
        shown = turn.context + reply
    summary = log.summary() | counts
    print(f"\n\n{json.dumps(summary)}")
    return summary


def _walk(log: Log, tokenize: Callable[[Record], list[Turn]], counts: Counter[str]) -> Iterator[list[Turn]]:
    total = 0
    for episode in tqdm(log, "Tokenising", leave=False, unit=" episodes", disable=ranks.rank > 0 or None):
        turns, logged = tokenize(episode), sum(map(is_trained, episode["messages"]))
        total += logged
        counts["skipped_turns"] += logged - len(turns)
        counts["overflow_turns"] += logged - sum(not turn.overflowed for turn in turns)
        counts["cut_observations"] += sum(turn.shortened for turn in turns)
        counts["context_tokens"] += sum(len(turn.context) for turn in turns)
        counts["trained_tokens"] += sum(len(turn.candidates[turn.taken][0]) for turn in turns)
        yield turns
    unfit = "do not fit --max-context-tokens, or the model's positions less --max-new-tokens, even with no history"
    if counts["skipped_turns"] == total:
        raise UsageError(f"Nothing to train on: all {total:,} turns {unfit}.")
    if counts["skipped_turns"]:
        warn(f"{counts['skipped_turns']:,} of {total:,} turns are left out. They {unfit}.")
    if shortened := counts["overflow_turns"] - counts["skipped_turns"]:
        warn(f"{shortened:,} of {total:,} turns overflow the context and lose their oldest history.")
    if counts["cut_observations"]:
        warn(f"{counts['cut_observations']:,} of {total:,} observations are cut to --max-observation-tokens.")


def _harmless(text: str) -> str:
    """Control characters in a log must not drive the terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda found: ascii(found[0])[1:-1], text)
