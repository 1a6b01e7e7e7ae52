"""Install as a user would, and run both commands outside the checkout. Dependencies come from this environment."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_both_commands_run_when_installed(source, model_dir, tmp_path):
    pip, site = [sys.executable, "-m", "pip", "--quiet"], tmp_path / "site"
    package = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        copy = shutil.copytree(ROOT, tmp_path / "copy", ignore=shutil.ignore_patterns(".*", "runs", "*.egg-info"))
        subprocess.run([*pip, "wheel", "--no-deps", "--wheel-dir", tmp_path, copy], check=True)
        (package,) = tmp_path.glob("*.whl")
    subprocess.run([*pip, "install", "--no-deps", "--target", site, package], check=True)

    def run(*command):
        environment = os.environ | {"PYTHONPATH": str(site)}
        return subprocess.run(command, cwd=tmp_path, env=environment, check=True, stdout=subprocess.PIPE, text=True)

    assert run(sys.executable, "-c", "import envs; print(envs.__file__)").stdout.startswith(str(site))
    flags = ["--model", model_dir(), "--env-id", "GuessNumber-v0", "--eval-episodes", "2", "--run-dir"]
    run(site / "bin/ppo-multiturn", "--total-timesteps", "128", *flags, "online")
    run(site / "bin/ppo-offline", "--data", "online", "--ppo-rounds", "1", *flags, "offline")
    for folder in tmp_path / "online", tmp_path / "offline":
        assert json.loads((folder / "summary.json").read_text())["global_step"] > 0
        assert "<svg" in (folder / "report.html").read_text("utf-8")
