"""report.html: the curves, diagnoses and transcripts of one run or several, in a file that needs nothing else."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import jinja2

from envs.errors import UsageError
from envs.run.charts import Chart, Series
from envs.run.diagnoses import conclusion, interval

LEARNING = {
    "charts/success_rate": ("Success", "Recent training episodes. Dashed: before training."),
    "charts/episodic_return": ("Return", "Recent training episodes. Dashed: before training."),
    "charts/episodic_length": ("Episode length", "In turns. Dashed: before training."),
    "validation/mean_return": ("Validation return", "On fixed episodes. The highest is kept as the best adapter."),
    "heldout/gain": ("Held-out gain", "Advantage gained over the clone. The highest round is kept."),
    "heldout/bc_loss": ("Held-out cloning loss", "Negative log-probability of the logged replies."),
    "charts/effective_turns": ("Effective turns", "How much of the log still supports the policy."),
}
HEALTH = {
    "losses/entropy": ("Entropy", "Nats a turn. Should fall slowly, not to 0 at once."),
    "losses/approx_kl": ("KL of each update", "How far one update moves the policy."),
    "losses/clipfrac": ("Clipped ratios", "The share of decisions that moved past the clip range."),
    "losses/explained_variance": ("Explained variance", "Above 0 where the critic predicts returns."),
    "losses/value_loss": ("Value loss", "The critic's error before it is fitted to the new turns."),
    "losses/reference_kl": ("KL to the starting policy", "Nats a turn."),
    "losses/behaviour_kl": ("KL from the behaviour policy", "Grows as the policy leaves the log behind."),
    "charts/same_replies": ("Same replies", "The share of episodes that give one set of replies to different tasks."),
    "charts/invalid_rate": ("Invalid replies", "The share that names no action."),
    "charts/cut_rate": ("Cut replies", "The share that reaches the length cap."),
    "charts/overflow_rate": ("Overflowing turns", "The share that loses history."),
    "charts/observation_cut_rate": ("Cut observations", "The share that lost their middle."),
    "charts/env_failures": ("Environment failures", "So far."),
    "charts/SPS": ("Speed", "Turns a second."),
}
UNCHARTED = {  # the scripts' own. Any metric that is not named on this page is a user's, and gets a chart
    "global_step",
    "validation/success_rate",
    "heldout/explained_variance",
    *(f"charts/{name}" for name in ("episodes", "min_return", "max_return", "reward_rate", "tokens_per_turn")),
    *(f"charts/{name}" for name in ("learning_rate", "ent_coef", "kl_coef")),
    *(f"losses/{name}" for name in ("policy_loss", "bc_loss", "initial_log_ratio", "grad_norm")),
    *(f"losses/{name}" for name in ("optimizer_steps", "skipped_steps")),
}
BASELINES = dict(zip(LEARNING, ("success_rate", "mean_return", "mean_length"), strict=False))
STAGES = {"initial_eval": "before training", "bc_eval": "after cloning", "final_eval": "after training"}
STAGES |= {"best_eval": "best adapter"}
TRANSCRIPTS = 2  # early, and as many late


@dataclass
class Run:
    name: str
    settings: dict[str, Any]
    results: dict[str, Any]
    metrics: list[dict[str, Any]]
    diagnoses: list[dict[str, Any]]
    transcripts: dict[str, list[dict[str, Any]]]


def render_report(folders: Sequence[Path]) -> str:
    runs = [_read_run(folder) for folder in folders]
    for run, folder in zip(runs, folders, strict=True):
        run.name = str(folder) if sum(other.resolve().name == run.name for other in folders) > 1 else run.name
    loader = jinja2.FileSystemLoader(Path(__file__).parent)
    templates = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    templates.filters["basename"] = lambda path: Path(path).name
    names = list(dict.fromkeys(name for run in runs for name in run.settings if name not in ("run_dir", "resume")))
    differing = [name for name in names if len({json.dumps(run.settings.get(name)) for run in runs}) > 1]
    return templates.get_template("report.html.jinja").render(
        runs=runs,
        sections={
            "Learning": _charts(runs, LEARNING),
            "PPO health": _charts(runs, HEALTH),
            "Other metrics": _charts(runs, _other_metrics(runs)),
        },
        names=names,
        differing=differing,
        stages={key: label for key, label in STAGES.items() if any(run.results.get(key) for run in runs)},
        interval=interval,
        conclusion=conclusion,
        exp=math.exp,
    )


def read_rows(file: Path) -> list[dict[str, Any]]:
    """The whole lines of a log that may be absent, or being written."""
    return [json.loads(line) for line in file.read_bytes().split(b"\n")[:-1]] if file.exists() else []


def _read_run(folder: Path) -> Run:
    try:
        settings = json.loads((folder / "args.json").read_bytes())
        results = next(file for name in ("summary.json", "progress.json") if (file := folder / name).exists())
        offline = "total_timesteps" not in settings
        transcripts = _first_and_last(folder / ("transcripts.jsonl" if offline else "episodes.jsonl"))
        logs = read_rows(folder / "metrics.jsonl"), read_rows(folder / "diagnoses.jsonl")
        return Run(folder.resolve().name, settings, json.loads(results.read_bytes()), *logs, transcripts)
    except (OSError, ValueError, StopIteration) as error:
        raise UsageError(f"{folder} is not a run folder, or is damaged. {error}") from error


def _first_and_last(file: Path) -> dict[str, list[dict[str, Any]]]:
    """Reads only the ends, since a long run's episodes fill gigabytes."""
    if not file.exists():
        return {}
    with file.open("rb") as log:
        early = [line for line in islice(log, TRANSCRIPTS) if line.endswith(b"\n")]
        start, end, span = sum(map(len, early)), file.stat().st_size, 2**16
        while True:
            log.seek(at := max(start, end - span))
            late = log.read(end - at).split(b"\n")[at > start : -1][-TRANSCRIPTS:]
            if len(late) == TRANSCRIPTS or at == start:
                return {"Early": list(map(json.loads, early)), "Late": list(map(json.loads, late))}
            span *= 4


def _other_metrics(runs: list[Run]) -> dict[str, tuple[str, str]]:
    names = dict.fromkeys(name for run in runs for row in run.metrics for name in row)
    known = UNCHARTED | LEARNING.keys() | HEALTH.keys()
    return {name: (name, "") for name in names if name not in known}


def _charts(runs: list[Run], metrics: dict[str, tuple[str, str]]) -> list[Chart]:
    charts = []
    for name, (title, hint) in metrics.items():
        series = [
            Series(number, points, (run.results.get("initial_eval") or {}).get(BASELINES.get(name)))
            for number, run in enumerate(runs)
            if (points := [(row["global_step"], row[name]) for row in run.metrics if _is_number(row.get(name))])
        ]
        trouble_only = name.endswith(("_rate", "_failures")) and name in HEALTH
        if series and not (trouble_only and not any(value for own in series for _, value in own.points)):
            charts.append(Chart(title, hint, series, share=name.endswith("_rate") and name != title))
    return charts


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float)
