"""A log: the checked episodes of some files, and what can be said of them without a model."""

import json
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import takewhile
from pathlib import Path
from typing import Any

from envs.episodes import Message, Record
from envs.errors import UsageError, warn
from envs.jsonfile import read_records
from envs.logs.shapes import Shape

SUFFIXES = (".json", ".jsonl", ".ndjson")


def is_trained(message: Message) -> bool:
    return message["role"] == "assistant" and "weight" not in message


class Log:
    """Episodes in the log format. Each is held as its line of JSON, since dictionaries take six times the room."""

    def __init__(self, episodes: Iterable[Record]) -> None:
        dump = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode
        self.lines = [f"{dump(episode)}\n".encode(errors="replace") for episode in episodes]

    def __iter__(self) -> Iterator[Record]:
        return map(json.loads, self.lines)

    def __len__(self) -> int:
        return len(self.lines)

    def __str__(self) -> str:
        facts = self.summary()
        scores = "success {success_rate:.2f}, return {mean_return:.2f}" if self.returns() else "not all have a reward"
        return ("The log has {episodes:,} episodes and {turns:,} turns: " + scores + ".").format(**facts)

    def word_calls(self, spoken: Callable[[str, list[Any]], str | None]) -> None:
        """Make tool calls part of their replies' text: as `spoken` words them, or else as a line of JSON each."""
        for number, line in enumerate(self.lines):
            if b'"tool_calls":' in line:
                episode = json.loads(line)
                for reply in episode["messages"]:
                    if calls := reply.pop("tool_calls", None):
                        plain = [reply["content"], *(json.dumps(call, ensure_ascii=False) for call in calls)]
                        reply["content"] = spoken(reply["content"], calls) or "\n".join(filter(None, plain))
                (self.lines[number],) = Log([episode]).lines

    def replies(self) -> Iterator[Message]:
        """Every agent turn that is trained on."""
        return (message for episode in self for message in episode["messages"] if is_trained(message))

    def returns(self) -> list[float]:
        """Each episode's return, or nothing unless all have one."""
        returns = [episode.get("reward") for episode in self]
        return [] if None in returns else returns  # type: ignore[return-value]

    def summary(self) -> dict[str, Any]:
        returns = self.returns()
        wins = sum(episode.get("success", episode.get("reward", 0) > 0) for episode in self)
        return {
            "episodes": len(self),
            "turns": sum(1 for _ in self.replies()),
            "mean_return": sum(returns) / len(self) if returns else None,
            "success_rate": wins / len(self) if returns else None,
        }

    def history_turns(self) -> int | None:
        """The history window that the episodes' environment asks for, where all say the same."""
        windows = {episode.get("history_turns") for episode in self}
        return windows.pop() if len(windows) == 1 else None

    def held_out(self, share: float, seed: int) -> set[int]:
        """The numbers of the episodes to keep from training: whole tasks, where the log names enough of them."""
        tasks = [("task", episode["task_id"]) if "task_id" in episode else n for n, episode in enumerate(self)]
        if round(share * len(set(tasks))) == 0:
            tasks = list(range(len(self)))
        distinct = list(dict.fromkeys(tasks))
        chosen = set(random.Random(seed).sample(distinct, min(round(share * len(distinct)), len(distinct) - 1)))
        return {number for number, task in enumerate(tasks) if task in chosen}


def read_log(
    paths: Sequence[str | Path], shape: Shape | None = None, need_rewards: bool = True, min_return: float | None = None
) -> Log:
    """Read and check files and folders. With `min_return`, keep only the episodes that reach it."""
    shape, files = (
        shape or Shape(),
        list({file.resolve(): file for path in paths for file in _files(Path(path))}.values()),
    )

    def episodes() -> Iterator[Record]:
        for file in files:
            for line, record in read_records(file, shape.is_record):
                try:
                    episode = shape.episode(record)
                except UsageError as error:
                    raise UsageError(f"{file}, line {line}: {error}") from error
                if "reward" not in episode and (need_rewards or min_return is not None):
                    raise UsageError(
                        f"{file}, line {line}: the episode has no reward, which PPO and --min-return need. Name its "
                        "key with --reward-key, or clone without rewards: --ppo-rounds 0."
                    )
                if min_return is None or episode["reward"] >= min_return:
                    yield episode

    log = Log(episodes())
    if not len(log):
        reaching = "" if min_return is None else f" that reaches --min-return {min_return}"
        raise UsageError(f"Nothing to train on: there is no episode{reaching} in {', '.join(map(str, paths))}.")
    _warn_of_preamble(log)
    return log


def _files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    if (path / "checkpoint.pt").exists():  # a run folder, whose other JSON files are not episodes
        return list(path.glob("episodes.jsonl"))
    entries = sorted(entry for entry in path.iterdir() if not entry.name.startswith("."))
    return [file for entry in entries if entry.is_dir() or entry.suffix.lower() in SUFFIXES for file in _files(entry)]


def _warn_of_preamble(log: Log) -> None:
    """Worked examples and an opening "OK" are often logged as if they were the agent's own turns."""
    common: list[Message] | None = None
    for episode in log:
        messages = [message for message in episode["messages"] if message["role"] != "system"]
        before_last = messages[: max(n for n, message in enumerate(messages) if is_trained(message))]
        pairs = zip(before_last if common is None else common, before_last, strict=False)
        common = [message for message, _ in takewhile(lambda pair: pair[0] == pair[1], pairs)]
        if len(common) < 2:
            return
    replies = (common or [])[1::2]
    if len(log) > 1 and any(is_trained(reply) and "actions" not in reply for reply in replies):
        warn(
            f"Every episode opens with the same exchange, ending in the reply {replies[-1]['content'][:60]!r}. If that "
            f"is an example or a preamble, keep it as context only with --skip-turns {len(replies)}."
        )
