"""The files of a run folder, written so that a crash leaves the old version or the new, never half of one."""

import json
import math
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Any

from envs.episodes import Episode
from envs.errors import UsageError
from envs.logs import Log
from envs.settings import SAVED_WITH_ADAPTER

CHECKPOINT_VERSION = 1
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
            _write_json(stage / name, content)

    def write_episodes(self, log: Log) -> None:
        with (self.path / "episodes.jsonl").open("wb") as file:
            file.writelines(log.lines)

    def read_checkpoint(self, load: Callable[[Path], Any]) -> dict[str, Any]:
        path = self.path / "checkpoint.pt"
        try:
            state = dict(load(path))
        except Exception as error:  # a damaged file can raise almost anything
            raise UsageError(f"{path} is damaged. Start from --init-adapter {self.path}/adapter instead.") from error
        if state.get("format_version") != CHECKPOINT_VERSION:
            raise UsageError(f"{path} has format version {state.get('format_version')}. Upgrade cleanturn to open it.")
        return state

    @contextmanager
    def saving(self, settings: dict[str, Any], state: dict[str, Any]) -> Iterator[Path]:
        """A staging folder for a checkpoint and an adapter, which already has the settings of both."""
        state |= {"format_version": CHECKPOINT_VERSION, "log_sizes": self.log_sizes()}
        policy = {"format_version": CHECKPOINT_VERSION, "args": {name: settings[name] for name in SAVED_WITH_ADAPTER}}
        with self.staging() as stage:
            (stage / "adapter").mkdir()
            _write_json(stage / "adapter/policy.json", policy)
            _write_json(stage / "args.json", settings | {"versions": {name: version(name) for name in LIBRARIES}})
            yield stage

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


def _write_json(file: Path, content: dict[str, Any]) -> None:
    file.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")
