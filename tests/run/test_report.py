"""report.html."""

import json
import math
import re
import shutil
import subprocess
import sys
from html.parser import HTMLParser

import pytest
from hypothesis import given
from hypothesis import strategies as st

import ppo_multiturn as ppo
from envs import UsageError, charts
from envs.run.report import render_report
from tiny import TOY, make_args, read_lines

HOSTILE = '<script>alert("x")</script><img src=x onerror=y> {{ 7*7 }} & é'


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, text):
        self.texts += [text.strip()] if text.strip() else []


@pytest.fixture(scope="module")
def runs(model_dir, tmp_path_factory):
    root = tmp_path_factory.mktemp("reports")
    env = {"env_id": f"{TOY}:Extreme", "env_kwargs": json.dumps({"observation": HOSTILE, "actions": ["<b>", "</td>x"]})}
    for seed in 1, 2:
        ppo.main(make_args(model_dir(), seed=seed, total_timesteps=36, run_dir=str(root / f"run{seed}"), **env))
    return root / "run1", root / "run2"


def test_text_stays_text_and_nothing_is_fetched(runs):
    page = Page((runs[0] / "report.html").read_text("utf-8"))
    assert HOSTILE in page.texts and {"<b>", "</td>x"} & set(page.texts)
    assert not {tag for tag, _ in page.tags} & {"script", "img", "link"}
    assert not any({"src", "href"} & attributes.keys() for _, attributes in page.tags)


def test_transcripts_show_the_first_and_last_episodes_turn_by_turn(runs):
    text, episodes = "|".join(Page(render_report(runs[:1])).texts), read_lines(runs[0] / "episodes.jsonl")
    for episode in episodes[0], episodes[-1]:
        reply = episode["messages"][1]
        numbers = "|".join(f"{reply[name]:.3f}" for name in ("reward", "value", "advantage"))
        assert f"{reply['content']}|{math.exp(reply['logprob']):.2g}|{numbers}" in text
    last = episodes[-1]["messages"][3]
    assert last["value"] != 0 and last["advantage"] == pytest.approx(last["reward"] - last["value"])


def test_the_curve_and_the_baseline_are_the_logged_numbers(runs):
    tags = Page(render_report(runs[:1])).tags
    points = next(attributes["points"] for tag, attributes in tags if tag == "polyline").split()
    baseline = next(attributes["d"] for _, attributes in tags if attributes.get("class") == "baseline")
    heights = [float(point.split(",")[1]) for point in points] + [float(re.search(r" (.*)H", baseline)[1])]
    rates = [row["charts/success_rate"] for row in read_lines(runs[0] / "metrics.jsonl")]
    rates.append(json.loads((runs[0] / "summary.json").read_text())["initial_eval"]["success_rate"])
    assert [(charts.BOTTOM - y) / (charts.BOTTOM - charts.TOP) for y in heights] == pytest.approx(rates, abs=1e-3)


@given(st.lists(st.floats(-1e9, 1e9), min_size=1, max_size=20), st.integers(1, 50))
def test_any_curve_stays_inside_its_chart(values, repeats):
    series = charts.Series(0, list(enumerate(values * repeats)))
    line = charts.Chart("", "", [series]).line(series)
    assert len(line) <= charts.MAX_POINTS
    assert all(charts.LEFT <= x <= charts.RIGHT and charts.TOP <= y <= charts.BOTTOM for x, y in line)


def test_the_command_overlays_runs_also_one_that_is_being_written(runs, tmp_path):
    running = shutil.copytree(runs[1], tmp_path / "running")
    (running / "summary.json").unlink()
    for log in "metrics.jsonl", "episodes.jsonl":
        (running / log).write_bytes((running / log).read_bytes()[:-9])
    subprocess.run([sys.executable, "-m", "envs", "report", runs[0], running], cwd=tmp_path, check=True)
    page = Page((tmp_path / "report.html").read_text("utf-8"))
    assert {attributes["class"] for tag, attributes in page.tags if tag == "g"} == {"c0", "c1"}
    assert {"run1", "running", "seed 1", "seed 2"} <= set(page.texts)
    with pytest.raises(UsageError, match="not a run folder"):
        render_report([tmp_path])
