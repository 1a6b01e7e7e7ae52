"""Show a run's metrics as they come: a progress bar, TensorBoard and, if asked, Weights & Biases."""

import time
from importlib import import_module
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.event_file_writer import EventFileWriter
from tqdm import tqdm

BAR_FORMAT = "{l_bar}{bar}| {n}/{total} [{remaining} left, {rate_noinv_fmt}{postfix}]"


class Dashboard:
    def __init__(self, folder: Path, step: int, total: int, settings: dict[str, Any]) -> None:
        self.wandb, self.stamped = None, (step, time.perf_counter())
        if settings["track"]:
            self.wandb = import_module("wandb").init(project="cleanturn", name=folder.name, config=settings)
        self.events = EventFileWriter(str(folder), flush_secs=5)
        # Hides whatever an interrupted run logged after its last checkpoint.
        self.events.add_event(Event(step=step + 1, file_version="brain.Event:2"))
        self.events.add_event(Event(step=step + 1, session_log=SessionLog(status=SessionLog.START)))
        self.bar = tqdm(
            desc="Training",
            total=total,
            initial=step,
            unit=" turns",
            bar_format=BAR_FORMAT,
            disable=step >= total,
            nrows=24,  # tqdm would hide the bar in a terminal that reports no height
        )

    def advance(self, label: str, turns: int) -> None:
        """Move the bar between two rows of metrics."""
        self.bar.set_description(label, refresh=False)
        self.bar.update(turns)

    def stamp(self, step: int) -> dict[str, Any]:
        """The metrics of a pass over logged turns that ends now: its speed, and no episodes played."""
        (last_step, last_time), self.stamped = self.stamped, (step, time.perf_counter())
        speed = (step - last_step) / (self.stamped[1] - last_time)
        return {"global_step": step, "charts/SPS": speed, "charts/success_rate": None, "charts/episodic_return": None}

    def show(self, metrics: dict[str, Any]) -> None:
        step = metrics["global_step"]
        known = {name: value for name, value in metrics.items() if value is not None and name != "global_step"}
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
        self.bar.close()
        self.events.close()
        if self.wandb:
            self.wandb.finish()
