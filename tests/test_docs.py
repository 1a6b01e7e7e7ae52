"""The commands of the README and the docs, in the order of each page, with a tiny model and a few turns."""

import re
import runpy
import shlex
import shutil
import subprocess
import sys
from contextlib import ExitStack
from functools import wraps
from pathlib import Path

import pytest
import tyro

import ppo_multiturn as online
import ppo_offline as offline
from envs.__main__ import record
from envs.run import settings
from tiny import make_args

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
# .ci/run and test_install.py run these. A benchmark has fixed models and sizes, so only its flags are checked here.
SET_UP = re.compile(r"python3 -m venv|pip install|(ALFWORLD_DATA=\S+ )?pytest")
SMALL = {
    online: "--num-envs 1 --num-steps 4 --num-minibatches 1 --total-timesteps 4 --eval-episodes 1",
    offline: "--num-envs 2 --eval-episodes 1",
}
LOOPBACK = ["--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1"]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text("utf-8"), re.DOTALL)


def commands(page):
    text = "".join(blocks(page, "bash")).replace("\\\n", " ").replace(" && ", "\n").replace(".venv/bin/", "")
    return [line for line in text.splitlines() if not SET_UP.match(line)]


def shrunk(script, flags, model):
    """The flags, then those that make the run small. Of two values the later one counts."""
    if "--resume" in flags:
        return flags
    small = [*SMALL[script].split(), "--model", model]
    return [*flags, *small, *(["--total-timesteps", "0"] if "--total-timesteps 0" in " ".join(flags) else [])]


@pytest.fixture
def users_folder(model_dir, tmp_path, monkeypatch):
    """A clone's examples, and the files that the pages take a user to have."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(offline, "DEMO_TURNS", 100)
    shutil.copytree(ROOT / "examples", "examples")
    shutil.copy(online.__file__, ".")
    Path("doors.py").write_text(blocks(ROOT / "docs/environments.md", "python")[0])
    Path("my_env.py").write_text("from envs.games.guess_number import GuessNumber as MyEnv")
    Path("prompts.jsonl").write_text('{"prompt": "Say a word."}\n{"prompt": "Say two."}\n')
    Path("grade.py").write_text("def score(prompt, reply):\n    return len(reply)")
    record("GuessNumber-v0", Path("logs/guess.jsonl"), episodes=8)
    online.main(make_args(model_dir(), run_dir="runs/online"))
    for name in "abc":
        shutil.copytree("runs/online", f"runs/{name}")


@pytest.mark.parametrize("page", [page for page in PAGES if commands(page)], ids=lambda page: page.name)
def test_commands_run(page, users_folder, model_dir, monkeypatch):
    address = ""
    with ExitStack() as servers:
        for line in commands(page):
            program, *words = shlex.split(line.replace("http://127.0.0.1:8000", address), comments=True)
            if script := {"ppo-multiturn": online, "ppo-offline": offline}.get(program):
                assert script.main(settings.parse(script.Args, shrunk(script, words, model_dir())))
            elif program == "torchrun":
                launch = [sys.executable, "-m", "torch.distributed.run", *LOOPBACK]
                small = [*shrunk(online, words, model_dir()), "--total-timesteps", "8", "--device", "cpu"]
                subprocess.run([*launch, *small], check=True, timeout=300)
            elif program == "tensorboard":
                subprocess.run([sys.executable, "-m", "tensorboard.main", *words, "--inspect"], check=True)
            elif words[-1] == "&":
                serve = [sys.executable, *words[:-1], "--port", "0"]
                server = servers.enter_context(subprocess.Popen(serve, stdout=subprocess.PIPE, text=True))
                servers.callback(server.kill)
                address = server.stdout.readline().split()[-1]
            elif words[0].startswith("benchmarks/"):
                monkeypatch.syspath_prepend(ROOT / "benchmarks")
                main = runpy.run_path(str(ROOT / words[0]))["main"]
                tyro.cli(wraps(main)(lambda *_, **__: None), args=words[1:])
            else:
                assert program == "python"
                few = ["--episodes", "6"] if "record" in words else []
                subprocess.run([sys.executable, *words, *few], input=b"left\n", check=True, timeout=300)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
