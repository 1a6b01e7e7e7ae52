"""Tasks from a file, in parts that training, validation and evaluation do not share."""

import json
import random
from pathlib import Path
from typing import Any

from envs.contract import choose_task
from envs.errors import UsageError
from envs.jsonfile import read_records

Row = dict[str, Any]  # a line of text is {"prompt": line}
PARTS = {"train": 0, "eval": 1, "evaluation": 1, "test": 1, "validation": 2, "valid": 2, "val": 2, "dev": 2}


class Tasks:
    """The rows of a file. Evaluation gets those of `eval_path`, or those whose "split" says so, or else a fixed fifth.

    Rows with the same value under `key`, by default rows that are equal, never fall on both sides.
    """

    def __init__(self, path: str | Path, eval_path: str | Path | None = None, key: str | None = None) -> None:
        training: list[Row] = []
        evaluation: list[Row] = read_tasks(Path(eval_path), key) if eval_path else []
        validation: list[Row] = []
        for row in read_tasks(Path(path), key):
            (training, evaluation, validation)[PARTS[_split(row)]].append(row)
        if not evaluation and training:
            evaluation = random.Random(0).sample(training, max(1, len(training) // 5))

        def without(rows: list[Row], others: list[Row]) -> list[Row]:
            taken = {_identity(row, key) for row in others}
            return [row for row in rows if _identity(row, key) not in taken]

        self.training, self.evaluation = without(training, evaluation + validation), evaluation
        self.validation = without(validation, evaluation)
        if not self.training:
            raise UsageError(f"{path} has no {key or 'task'} left for training beside those for evaluation. Add more.")

    def choose(self, seed: int | None) -> Row:
        """The task for the seed that `reset` was given."""
        return choose_task(seed, self.training, self.evaluation, self.validation)


def read_tasks(path: Path, key: str | None) -> list[Row]:
    if not path.is_file():
        raise UsageError(f"There is no file {path}. Correct the path in --env-kwargs.")
    rows = []
    if path.suffix.lower() in (".json", ".jsonl", ".ndjson"):
        for line, record in read_records(path, lambda _: False):
            rows.append(row := record if isinstance(record, dict) else {"prompt": record})
            if key and not (isinstance(row.get(key), str) and row[key].strip()):
                raise UsageError(f'{path}, line {line}: there is no text under "{key}".')
            if _split(row) not in PARTS:
                raise UsageError(f"{path}, line {line}: the split {_split(row)!r} is not one of {', '.join(PARTS)}.")
    else:
        try:
            rows = [{"prompt": line.strip()} for line in path.read_text("utf-8-sig").split("\n") if line.strip()]
        except UnicodeDecodeError as error:
            raise UsageError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    if not rows:
        raise UsageError(f"{path} holds no {key or 'task'}s.")
    return rows


def _split(row: Row) -> str:
    return str(row.get("split") or "train").strip().lower()


def _identity(row: Row, key: str | None) -> str:
    return json.dumps(row.get(key) if key else row | {"split": None}, sort_keys=True)
