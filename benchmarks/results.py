"""Boil finished runs down to what is committed: their figures as JSON, their curves as SVG, and a table.

python benchmarks/results.py runs/default-1 runs/default-2 --out docs/results/default

A run's folder is named row-seed.
"""

import json
from html import escape
from itertools import groupby
from pathlib import Path
from statistics import mean
from typing import Any, Literal

import numpy as np
import tyro

from envs.run.charts import Chart, Series
from envs.run.diagnoses import interval
from envs.run.report import read_rows

COLOURS = "#2f74d0 #d9730d #159570 #c4479b #8062d6 #968a12 #1798b5 #d6453d"
METRICS = {"success_rate": "charts/success_rate", "mean_return": "charts/episodic_return"}
MOST_POINTS = 40
Runs = dict[str, dict[str, Any]]


def boil(folder: Path) -> dict[str, Any]:
    """A run's summary, its minutes of training, and its curves averaged in bins."""
    files = [file for name in ("summary.json", "measured.json") if (file := folder / name).exists()]
    kept = {name: value for file in files for name, value in json.loads(file.read_bytes()).items()}
    rows = read_rows(folder / "metrics.jsonl")
    turns = np.diff([0, *(row["global_step"] for row in rows)])
    kept["minutes"] = round(sum(count / row["charts/SPS"] for count, row in zip(turns, rows, strict=True)) / 60, 1)
    rows = [row for row in rows if row["charts/success_rate"] is not None]
    bins = np.array_split(np.array(rows), min(MOST_POINTS, len(rows))) if rows else []
    kept["curves"] = {"turns": [own[-1]["global_step"] for own in bins]}
    for figure, metric in METRICS.items():
        kept["curves"][figure] = [round(mean(row[metric] for row in own), 3) for own in bins]
    return kept


def row_of(name: str) -> str:
    return name.rpartition("-")[0]


def table(runs: Runs) -> list[str]:
    """A line for each row. Blackjack's have an exact return in place of an evaluation."""
    lines = ["| row | seeds | turns | success by seed | mean success | mean return | minutes |", "| --- " * 7 + "|"]
    for row, group in groupby(runs.items(), lambda run: row_of(run[0])):
        names, own = zip(*group, strict=True)
        finals = [run["final_eval"] for run in own]
        if all(finals):
            by_seed = ", ".join("{:.2f} ({:.2f} to {:.2f})".format(e["success_rate"], *interval(e)) for e in finals)
            figures = [by_seed, *(f"{mean(final[figure] for final in finals):.2f}" for figure in METRICS)]
        else:
            figures = ["", "", ", ".join(f"{run['exact_return']:.4f}" for run in own)]
        seeds = ", ".join(name.rpartition("-")[2] for name in names)
        turns, minutes = (mean(run[name] for run in own) for name in ("global_step", "minutes"))
        lines.append(f"| {' | '.join([f'`{row}`', seeds, f'{turns:,.0f}', *figures, f'{minutes:.0f}'])} |")
    return lines


def draw(runs: Runs, figure: str) -> str:
    """A line for each run and a colour for each row: the evaluation before training, then training episodes."""
    rows, curves = list(dict.fromkeys(row_of(name) for name in runs if runs[name]["curves"]["turns"])), []
    for name, run in runs.items():
        start = [(0, run["initial_eval"][figure])] if run["initial_eval"] else []
        if points := list(zip(run["curves"]["turns"], run["curves"][figure], strict=True)):
            curves.append(Series(rows.index(row_of(name)), [*start, *points]))
    chart = Chart(figure.replace("_", " ").capitalize(), "", curves, share=figure == "success_rate")
    parts = ['<rect width="520" height="250" y="-22" fill="white"/>', f'<text x="46" y="-5">{chart.title}</text>']
    for tick in chart.y_ticks:
        parts.append(f'<path d="M{chart.x(0)} {chart.y(tick)}H{chart.x(chart.last_step)}" stroke="#e1e4ea"/>')
        parts.append(f'<text x="40" y="{chart.y(tick) + 4}" text-anchor="end">{tick:g}</text>')
    parts += [f'<text x="{chart.x(tick)}" y="207" text-anchor="middle">{tick:,g}</text>' for tick in chart.x_ticks]
    parts.append('<text x="217" y="223" text-anchor="middle">turns</text>')
    colours = COLOURS.split() * len(rows)
    for series in curves:
        line = " ".join(f"{x},{y}" for x, y in chart.line(series))
        parts.append(f'<polyline points="{line}" fill="none" stroke="{colours[series.run]}" stroke-width="1.3"/>')
    parts += [f'<text x="400" y="{14 + 16 * n}" fill="{colours[n]}">{escape(row)}</text>' for n, row in enumerate(rows)]
    frame = 'xmlns="http://www.w3.org/2000/svg" viewBox="0 -22 520 250" width="520" font-family="sans-serif"'
    return "\n".join([f'<svg {frame} font-size="12" fill="#3a4252">', *parts, "</svg>\n"])


def main(
    folders: tuple[Path, ...], /, out: Path, figure: Literal["success_rate", "mean_return"] = "success_rate"
) -> None:
    runs = {folder.name: boil(folder) for folder in folders}
    out.parent.mkdir(parents=True, exist_ok=True)
    entries = ",\n".join(f"{json.dumps(name)}: {json.dumps(run)}" for name, run in runs.items())
    out.with_suffix(".json").write_text(f"{{\n{entries}\n}}\n")
    if any(run["curves"]["turns"] for run in runs.values()):
        out.with_suffix(".svg").write_text(draw(runs, figure), "utf-8")
    print(*table(runs), sep="\n")


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
