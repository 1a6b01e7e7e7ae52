"""The files of a run folder, written so that a crash leaves the old version or the new, never half of one."""

import json
import math
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Any

from envs.episodes import Episode
from envs.errors import UsageError

LOGS = ("metrics.jsonl", "episodes.jsonl")
LIBRARIES = ("torch", "transformers", "peft", "bitsandbytes", "gymnasium", "minigrid")


class RunFolder:
    def __init__(self, path: Path, resume: bool = False) -> None:
        self.path = path
        try:
            path.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise UsageError(f"Cannot make the folder {path}: {error.strerror}. Choose another --run-dir.") from error
        if not resume and any(path.iterdir()):
            raise UsageError(f"{path} already exists. Continue it with --resume {path}, or choose another --run-dir.")

    @contextmanager
    def staging(self) -> Iterator[Path]:
        """A scratch folder. When the block ends without error, each file in it replaces its namesake in the run."""
        stage = self.path / ".staging"
        shutil.rmtree(stage, ignore_errors=True)
        stage.mkdir()
        try:
            yield stage
            for file in sorted(path for path in stage.rglob("*") if path.is_file()):
                with file.open("rb+") as written:
                    os.fsync(written.fileno())
                target = self.path / file.relative_to(stage)
                target.parent.mkdir(parents=True, exist_ok=True)
                file.replace(target)
        finally:
            shutil.rmtree(stage, ignore_errors=True)

    def write_json(self, name: str, content: dict[str, Any]) -> None:
        with self.staging() as stage:
            (stage / name).write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")

    def write_args(self, settings: dict[str, Any]) -> None:
        self.write_json("args.json", settings | {"versions": {name: version(name) for name in LIBRARIES}})

    def log(self, metrics: dict[str, Any], episodes: list[Episode]) -> None:
        finite = {name: value if value is None or math.isfinite(value) else None for name, value in metrics.items()}
        for log, rows in zip(LOGS, ([finite], [episode.record() for episode in episodes]), strict=True):
            with (self.path / log).open("a", encoding="utf-8") as file:
                file.writelines(json.dumps(row) + "\n" for row in rows)

    def log_sizes(self) -> dict[str, int]:
        return {log: (self.path / log).stat().st_size if (self.path / log).exists() else 0 for log in LOGS}

    def rewind_logs(self, sizes: dict[str, int]) -> None:
        """Drop the rows written after a checkpoint, which the resumed run will write again."""
        for log, size in self.log_sizes().items():
            if size > sizes[log]:
                os.truncate(self.path / log, sizes[log])
