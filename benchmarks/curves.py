"""Boil finished online runs down to what is committed: their figures as JSON, and their learning curves as SVG.

python benchmarks/curves.py runs/default-1 runs/default-2 --out docs/results/default
"""

import json
from html import escape
from pathlib import Path

import tyro

from envs.charts import Chart, Series
from envs.report import read_rows

COLOURS = "#2f74d0 #d9730d #159570 #c4479b #8062d6 #968a12 #1798b5 #d6453d"
METRICS = ("charts/success_rate", "charts/episodic_return", "charts/invalid_rate")


def draw(chart: Chart, names: list[str]) -> str:
    parts = ['<rect width="520" height="250" y="-22" fill="white"/>', f'<text x="46" y="-5">{chart.title}</text>']
    for tick in chart.y_ticks:
        parts.append(f'<path d="M{chart.x(0)} {chart.y(tick)}H{chart.x(chart.last_step)}" stroke="#e1e4ea"/>')
        parts.append(f'<text x="40" y="{chart.y(tick) + 4}" text-anchor="end">{tick:g}</text>')
    parts += [f'<text x="{chart.x(tick)}" y="207" text-anchor="middle">{tick:,g}</text>' for tick in chart.x_ticks]
    parts.append('<text x="217" y="223" text-anchor="middle">turns</text>')
    for series, name in zip(chart.series, names, strict=True):
        colour, points = COLOURS.split()[series.run % 8], " ".join(f"{x},{y}" for x, y in chart.line(series))
        parts.append(f'<polyline points="{points}" fill="none" stroke="{colour}" stroke-width="2"/>')
        parts.append(f'<text x="400" y="{14 + 16 * series.run}" fill="{colour}">{escape(name)}</text>')
    frame = 'xmlns="http://www.w3.org/2000/svg" viewBox="0 -22 520 250" width="520" font-family="sans-serif"'
    return "\n".join([f'<svg {frame} font-size="12" fill="#3a4252">', *parts, "</svg>\n"])


def main(runs: tuple[Path, ...], /, out: Path) -> None:
    """The curve starts at the evaluation before training, and goes on with recent training episodes."""
    kept, curves = {}, []
    for number, run in enumerate(runs):
        summary = json.loads((run / "summary.json").read_bytes())
        rows = [row for row in read_rows(run / "metrics.jsonl") if row["charts/success_rate"] is not None]
        kept[run.name] = summary | {name: [round(row[name], 3) for row in rows] for name in METRICS}
        kept[run.name]["turns"] = [row["global_step"] for row in rows]
        points = [(row["global_step"], row["charts/success_rate"]) for row in rows]
        curves.append(Series(number, [(0, summary["initial_eval"]["success_rate"]), *points]))
    out.parent.mkdir(parents=True, exist_ok=True)
    out.with_suffix(".json").write_text(json.dumps(kept) + "\n")
    out.with_suffix(".svg").write_text(draw(Chart("Success", "", curves, share=True), list(kept)), "utf-8")


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
