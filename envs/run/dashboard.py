"""Log a run's metrics as they come, and show them: a progress bar, diagnoses, TensorBoard and Weights & Biases."""

import os
import signal
import threading
import time
from collections.abc import Iterable
from functools import cache, partial
from importlib import import_module
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.event_file_writer import EventFileWriter
from tqdm import tqdm

from envs.episodes import Record
from envs.errors import warn
from envs.logs.recording import turns_to_a_reward
from envs.pool import ranks
from envs.run.diagnoses import diagnose
from envs.run.folder import RunFolder
from envs.run.report import read_rows

BAR_FORMAT = "{l_bar}{bar}| {n}/{total} [{remaining} left, {rate_noinv_fmt}{postfix}]"


class Dashboard:
    """While one is open, Ctrl-C and SIGTERM ask the run to stop at its next save, and a second stops it at once."""

    def __init__(self, run: RunFolder, step: int, total: int, settings: dict[str, Any]) -> None:
        self.run, self.settings, folder = run, settings, run.path
        self.rows = read_rows(folder / "metrics.jsonl")
        self.diagnosed = {diagnosis["name"] for diagnosis in read_rows(folder / "diagnoses.jsonl")}
        self.random_play = cache(partial(turns_to_a_reward, settings))
        self.wandb: Any = None
        self.stamped, self.asked_to_stop = (step, time.perf_counter()), False
        if run.writes:
            self._open_loggers(step)
        self.bar = tqdm(
            desc="Training",
            total=total,
            initial=step,
            unit=" turns",
            bar_format=BAR_FORMAT,
            disable=step >= total or not run.writes,
            nrows=24,  # tqdm would hide the bar in a terminal that reports no height
        )
        numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
        self.handlers = {number: signal.signal(number, self._ask_to_stop) for number in numbers}

    def _open_loggers(self, step: int) -> None:
        if self.settings["track"]:
            name = self.run.path.name
            self.wandb = import_module("wandb").init(project="cleanturn", name=name, config=self.settings)
        self.events = EventFileWriter(str(self.run.path), flush_secs=5)
        # Hides whatever an interrupted run logged after its last checkpoint.
        self.events.add_event(Event(step=step + 1, file_version="brain.Event:2"))
        self.events.add_event(Event(step=step + 1, session_log=SessionLog(status=SessionLog.START)))

    def _ask_to_stop(self, *_: object) -> None:
        if self.asked_to_stop:
            raise KeyboardInterrupt
        self.asked_to_stop = True
        # Not print, which the signal may have interrupted.
        os.write(2, b"\nStopping once this iteration or pass is saved. Interrupt again to stop now and lose it.\n")

    def advance(self, label: str, turns: int) -> None:
        """Move the bar between two rows of metrics."""
        self.bar.set_description(label, refresh=False)
        self.bar.update(turns)

    def stamp(self, step: int) -> dict[str, Any]:
        """The metrics of a pass over logged turns that ends now: its speed, and no episodes played."""
        (last_step, last_time), self.stamped = self.stamped, (step, time.perf_counter())
        speed = (step - last_step) / (self.stamped[1] - last_time)
        return {"global_step": step, "charts/SPS": speed, "charts/success_rate": None, "charts/episodic_return": None}

    def log(self, metrics: dict[str, Any], episodes: Iterable[Record], name: str = "episodes.jsonl") -> None:
        self.run.stopping = any(ranks.join([self.asked_to_stop]))  # all processes stop at the same save
        if not self.run.writes:
            return
        metrics = {key: value.item() if hasattr(value, "item") else value for key, value in metrics.items()}
        self.run.append("metrics.jsonl", [metrics])
        self.run.append(name, episodes)
        self.rows.append(metrics)
        self._show(metrics)
        for symptom, message in diagnose(self.rows, self.settings, self.random_play):
            if symptom not in self.diagnosed:
                self.diagnosed.add(symptom)
                warn(message)
                row = {"global_step": metrics["global_step"], "name": symptom, "message": message}
                self.run.append("diagnoses.jsonl", [row])

    def _show(self, metrics: dict[str, Any]) -> None:
        step = metrics["global_step"]
        known = {name: value for name, value in metrics.items() if isinstance(value, int | float)}
        del known["global_step"]
        values = [Summary.Value(tag=name, simple_value=value) for name, value in known.items()]
        self.events.add_event(Event(wall_time=time.time(), step=step, summary=Summary(value=values)))
        if self.wandb:
            self.wandb.log(known, step=step)
        status = "success not known yet"
        if "losses/bc_loss" in known:
            status = f"loss {known['losses/bc_loss']:.2f}"
        elif "charts/effective_turns" in known:
            gain = f", held-out gain {known['heldout/gain']:+.3f}" if "heldout/gain" in known else ""
            status = f"{known['charts/effective_turns']:.0f} effective turns{gain}"
        elif "charts/success_rate" in known:
            status = f"success {known['charts/success_rate']:.2f}, return {known['charts/episodic_return']:.2f}"
        self.bar.set_postfix_str(status, refresh=False)
        self.bar.update(step - self.bar.n)

    def close(self) -> None:
        for number, handler in self.handlers.items():
            signal.signal(number, handler)
        self.bar.close()
        if self.run.writes:
            self.events.close()
        if self.wandb:
            self.wandb.finish()
