"""The files of a run folder, written by one process so that a crash leaves the old version or the new, never half."""

import errno
import json
import math
import os
import re
import shlex
import shutil
import sys
import zipfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from types import TracebackType
from typing import Any, Self

from filelock import FileLock, Timeout

from envs.errors import EnvironmentFailure, UsageError
from envs.logs import Log
from envs.pool import ranks
from envs.run import flags
from envs.run.diagnoses import conclusion
from envs.run.report import render_report
from envs.run.settings import SAVED_WITH_ADAPTER

CHECKPOINT_VERSION = 1
LOGS = ("metrics.jsonl", "episodes.jsonl", "diagnoses.jsonl", "transcripts.jsonl")
LIBRARIES = ("torch", "transformers", "peft", "bitsandbytes", "gymnasium", "minigrid")
FAILED_WRITE = re.compile("os error|inline_container|iostream")  # as the Rust libraries and torch.save report one


class RunFolder:
    """A context manager that holds the folder's lock, and tells how to resume if the run is cut short."""

    def __init__(self, path: str | None, resume: str | None) -> None:
        self.path, self.resume = Path(str(path)), bool(resume)
        self.writes = ranks.rank == 0
        self.stopping = False  # asked to stop after the next save
        self.lock = FileLock(self.path / ".lock", timeout=0)  # the system releases it however the process ends

    def __enter__(self) -> Self:
        if not self.writes:
            return self
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            self.lock.acquire()
        except Timeout as error:
            raise UsageError(
                f"Another process is writing {self.path}. Stop it, or choose another --run-dir."
            ) from error
        except OSError as error:
            raise UsageError(
                f"Cannot make the folder {self.path}: {error.strerror}. Choose another --run-dir."
            ) from error
        if not self.resume and any(not entry.name.startswith(".") for entry in self.path.iterdir()):
            self.lock.release()
            advice = f"Continue it with --resume {self.path}" if self.has_checkpoint() else "Empty it"
            raise UsageError(f"{self.path} already exists. {advice}, or choose another --run-dir.")
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        self.lock.release()
        program = [Path(sys.executable).name, sys.argv[0]] if sys.argv[0].endswith(".py") else sys.argv[:1]
        if ranks.size > 1:
            nodes = ["--nnodes", os.environ["GROUP_WORLD_SIZE"]] if os.environ["GROUP_WORLD_SIZE"] != "1" else []
            program = ["torchrun", *nodes, "--nproc-per-node", os.environ["LOCAL_WORLD_SIZE"], sys.argv[0]]
        command = shlex.join([*program, "--resume", str(self.path)])
        advice = f"Continue from the last checkpoint with: {command}" if self.has_checkpoint() else "Nothing was saved."
        if isinstance(error, KeyboardInterrupt):
            raise KeyboardInterrupt(advice if self.writes else "") from None
        if isinstance(error, EnvironmentFailure):
            raise EnvironmentFailure(f"{error}\n{advice}") from None
        if isinstance(error, _CannotSave) or getattr(error, "errno", 0) in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise UsageError(f"Cannot write to {self.path}; is the disk full? {error}. {advice}") from error

    def has_checkpoint(self) -> bool:
        return (self.path / "checkpoint.pt").exists()

    def read_checkpoint(self, load: Callable[[Path], Any]) -> dict[str, Any]:
        path = self.path / "checkpoint.pt"
        try:
            with zipfile.ZipFile(path) as archive:  # loading alone would not notice a changed byte
                if archive.testzip():
                    raise zipfile.BadZipFile
            state = dict(load(path))
        except Exception as error:  # a damaged file can raise almost anything
            raise UsageError(f"{path} is damaged. Start from --init-adapter {self.path}/adapter instead.") from error
        if state.get("format_version") != CHECKPOINT_VERSION:
            raise UsageError(f"{path} has format version {state.get('format_version')}. Upgrade cleanturn to open it.")
        return state

    def save(
        self,
        settings: dict[str, Any],
        state: dict[str, Any],
        write: Callable[[Path], object],
        saved_with_adapter: Iterable[str] = SAVED_WITH_ADAPTER,
    ) -> None:
        """Have `write` put a checkpoint and an adapter in a staging folder. The report follows them."""
        if self.writes:
            state |= {"format_version": CHECKPOINT_VERSION, "log_sizes": self._log_sizes()}
            settings = flags.to_json(settings)
            policy = {name: settings[name] for name in saved_with_adapter}
            progress = {name: state["progress"][name] for name in ("global_step", "initial_eval")}
            with self._staging() as stage:
                (stage / "adapter").mkdir()
                _write_json(stage / "adapter/policy.json", {"format_version": CHECKPOINT_VERSION, "args": policy})
                _write_json(stage / "args.json", settings | {"versions": {name: version(name) for name in LIBRARIES}})
                _write_json(stage / "progress.json", progress)
                write(stage)
                if state["progress"].get("best_step") == progress["global_step"]:
                    shutil.copytree(stage / "adapter", stage / "best_adapter")
            self._write_report()
        ranks.join([])  # no process leaves before the save is whole
        if self.stopping:
            raise KeyboardInterrupt

    def finish(self, summary: dict[str, Any]) -> dict[str, Any]:
        if self.writes:
            with self._staging() as stage:
                _write_json(stage / "summary.json", summary)
            self._write_report()
        print(f"Curves and transcripts are in {self.path / 'report.html'}\n{conclusion(summary)}".strip())
        return summary

    def write_episodes(self, log: Log) -> None:
        if self.writes:
            with (self.path / "episodes.jsonl").open("wb") as file:
                file.writelines(log.lines)

    def append(self, log: str, rows: Iterable[dict[str, Any]]) -> None:
        (self.path / "summary.json").unlink(missing_ok=True)  # a finished run is being extended
        with (self.path / log).open("a", encoding="utf-8") as file:
            file.writelines(json.dumps({name: _finite(value) for name, value in row.items()}) + "\n" for row in rows)

    def rewind_logs(self, sizes: dict[str, int]) -> None:
        """Drop the rows written after a checkpoint, which the resumed run will write again."""
        for log, size in self._log_sizes().items():
            if self.writes and size > sizes.get(log, 0):
                os.truncate(self.path / log, sizes.get(log, 0))

    def _log_sizes(self) -> dict[str, int]:
        return {log: (self.path / log).stat().st_size if (self.path / log).exists() else 0 for log in LOGS}

    def _write_report(self) -> None:
        page = render_report([self.path])
        with self._staging() as stage:
            (stage / "report.html").write_text(page, encoding="utf-8", errors="replace")

    @contextmanager
    def _staging(self) -> Iterator[Path]:
        """A scratch folder. When the block ends without error, each file in it replaces its namesake in the run."""
        stage = self.path / ".staging"
        shutil.rmtree(stage, ignore_errors=True)
        try:
            stage.mkdir()
            yield stage
            # The checkpoint goes last, so that whatever it needs is already there.
            files = sorted((path for path in stage.rglob("*") if path.is_file()), key=lambda path: path.suffix == ".pt")
            for file in files:
                with file.open("rb+") as written:
                    os.fsync(written.fileno())
            for file in files:
                target = self.path / file.relative_to(stage)
                target.parent.mkdir(parents=True, exist_ok=True)
                file.replace(target)
        except Exception as error:
            if isinstance(error, OSError) or FAILED_WRITE.search(str(error)):
                raise _CannotSave(error) from error
            raise
        finally:
            shutil.rmtree(stage, ignore_errors=True)


class _CannotSave(Exception):
    pass


def _finite(value: Any) -> Any:
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _write_json(file: Path, content: dict[str, Any]) -> None:
    file.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")
