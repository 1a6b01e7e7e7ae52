"""The changes that people make first, to a copy of a script or from a file of their own."""

import importlib.util
import json
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass, field, replace
from enum import Enum
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import ppo_multiturn as online
import ppo_offline as offline
from envs import UsageError, override
from envs.__main__ import record
from envs.run import flags, settings
from envs.run.flags import Saved
from tiny import TOY, make_agent, read_lines

ROOT = Path(__file__).parents[2]
both_scripts = pytest.mark.parametrize("script", [online, offline], ids=["online", "offline"])


@pytest.fixture
def small(model_dir, tmp_path):
    """small(script, kind) gives the flags of a short run, as `kind` or the script's own Args."""
    record(f"{TOY}:Gamble", tmp_path / "log.jsonl", episodes=12)

    def args(script, kind=None, **changes):
        common = {"model": model_dir(), "quantization": "none", "lora_rank": 4, "run_dir": str(tmp_path / "run")}
        own = {"data": (str(tmp_path / "log.jsonl"),), "ppo_rounds": 1}
        if hasattr(script, "collect"):
            own = {"env_id": f"{TOY}:Scripted", "num_envs": 2, "num_steps": 3, "total_timesteps": 12}
        return (kind or script.Args)(**common | own | {"eval_episodes": 0} | changes)

    return args


def saved_flags(run):
    return json.loads((run / "args.json").read_text())


@both_scripts
def test_a_linear_critic_is_saved_and_resumed_and_no_other_is_taken_for_it(script, small, tmp_path, monkeypatch):
    run = tmp_path / "run"
    with monkeypatch.context() as patch:
        patch.setattr(script, "make_critic", lambda width: torch.nn.Linear(width, 1, bias=False))
        summary = script.main(small(script))
        assert [name for name in load_file(run / "adapter/critic.safetensors") if "." in name] == ["0.weight"]
        assert script.main(script.Args(resume=str(run))) == summary
    with pytest.raises(UsageError, match=r"another critic.*without that file"):
        script.main(small(script, init_adapter=str(run / "adapter"), run_dir=str(tmp_path / "next")))


def test_a_bug_in_saving_is_not_blamed_on_the_disk(small, monkeypatch):
    monkeypatch.setattr(online, "save_file", lambda *_: {}["missing"])
    with pytest.raises(KeyError, match="missing"):
        online.main(small(online))


class Colour(Enum):
    RED = 1
    BLUE = 2


@dataclass
class Mine(online.Args):
    notes: Path = Path("notes.txt")
    extras: tuple[Path, ...] = ()
    maybe: Path | None = None
    pair: tuple[int, Path] = (1, Path("a"))
    sizes: list[int] = field(default_factory=lambda: [1, 2])
    colour: Colour = Colour.RED
    bias: float = -0.5
    temperature: Saved[float] = 1.0


def test_flags_of_any_common_type_come_back_as_they_were(small, tmp_path):
    changes = {"notes": Path("b/c"), "extras": (Path("d"),), "maybe": Path("e"), "sizes": [3], "colour": Colour.BLUE}
    args = small(online, Mine, **changes)
    summary = online.main(args)
    resumed = settings.parse(Mine, ["--resume", args.run_dir])
    for name in [*changes, "pair", "bias"]:
        assert getattr(resumed, name) == getattr(args, name)
    assert online.main(resumed) == summary
    with pytest.raises(UsageError, match="This run has --notes b/c"):
        online.main(replace(resumed, notes=Path("other")))


def test_a_flag_that_cannot_be_saved_is_refused_before_the_model_loads(small, monkeypatch):
    monkeypatch.delattr(online, "Agent")
    with pytest.raises(UsageError, match=r"--bias cannot be saved.*complex"):
        online.main(small(online, Mine, bias=1j))


def test_a_flag_marked_as_saved_goes_with_the_adapter(small, tmp_path):
    online.main(small(online, Mine, temperature=2.5, bias=3.0))
    words = ["--init-adapter", str(tmp_path / "run/adapter"), "--env-id", f"{TOY}:Scripted"]
    args = settings.parse(Mine, words)
    assert (args.temperature, args.bias) == (2.5, -0.5)
    with pytest.raises(UsageError, match="depends on --temperature"):
        settings.parse(online.Args, words)


@both_scripts
def test_the_scripts_mark_the_flags_that_are_always_saved(script):
    assert sorted(flags.marked_saved(script.Args())) == sorted(settings.SAVED_WITH_ADAPTER)


@both_scripts
@pytest.mark.parametrize("named", [{}, {"history_turns": None, "max_context_tokens": 2048}, {"max_new_tokens": 2}])
def test_python_and_the_command_line_settle_settings_alike(script, named, small, tmp_path):
    policy = {
        "action_mode": "generate",
        "history_turns": 1,
        "gamma": 0.5,
        "max_new_tokens": 3,
        "max_context_tokens": 999,
    }
    online.main(small(online, env_id="GuessNumber-v0", total_timesteps=0, **policy))
    given = {"init_adapter": str(tmp_path / "run/adapter"), "eval_episodes": 0, **named}
    given |= {"total_timesteps": 0} if script is online else {"data": (str(tmp_path / "log.jsonl"),), "ppo_rounds": 0}
    words = [word for name, value in given.items() for word in (flags.spelled(name), str(np.squeeze(value)))]
    script.main(script.Args(**given, run_dir=str(tmp_path / "python")))
    script.main(settings.parse(script.Args, [*words, "--run-dir", str(tmp_path / "shell")]))
    python, shell = (saved_flags(tmp_path / run) | {"run_dir": None} for run in ("python", "shell"))
    assert python == shell
    assert (python["quantization"], python["action_mode"]) == ("none", "generate")
    assert all(python[name] == (policy | named)[name] for name in ("gamma", "max_new_tokens", "max_context_tokens"))


def test_a_copy_of_the_defaults_takes_the_adapters_settings(small, tmp_path):
    online.main(small(online, env_id="GuessNumber-v0", total_timesteps=0, gamma=0.5))
    args = settings.inherit(replace(online.Args(), init_adapter=str(tmp_path / "run/adapter"), stop=("!",)))
    assert (args.quantization, args.gamma, args.stop) == ("none", 0.5, ("!",))


def test_override_checks_every_name_before_it_replaces_any(monkeypatch):
    monkeypatch.setattr(online, "plan", plan := online.plan)
    with pytest.raises(UsageError, match=r"no colect to replace. Did you mean collect"):
        override(online, plan=len, colect=len)
    assert online.plan is plan
    override(online, plan=len)
    assert online.plan is len


def test_a_new_metric_gets_a_chart_and_the_scripts_own_get_no_second(small, tmp_path, monkeypatch):
    offline.main(small(offline, run_dir=str(tmp_path / "offline")))
    online.main(small(online, run_dir=str(tmp_path / "online"), kl_coef=0.1, eval_every=1, eval_episodes=1))
    assert not any("Other metrics" in (tmp_path / run / "report.html").read_text() for run in ("online", "offline"))
    mine = {"mine/tensor": torch.tensor(0.5), "mine/slip_rate": np.float32(0), "mine/<b>": 2, "mine/word": "text"}
    update = online.update
    monkeypatch.setattr(online, "update", lambda *inputs: update(*inputs) | mine)
    online.main(small(online))
    charts = re.findall("<figcaption><b>(mine.*?)</b>", (tmp_path / "run/report.html").read_text())
    assert charts == ["mine/tensor", "mine/slip_rate", "mine/&lt;b&gt;"]


def test_the_starting_policy_is_there_without_a_kl_penalty(model_dir):
    agent, pool = make_agent(model_dir())
    (turn,), *_ = online.collect(agent, pool, 1)
    with agent.starting_policy():
        reference = agent([turn])[0][0]
    with agent.model.disable_adapter():
        torch.testing.assert_close(reference, agent([turn])[0][0])
    assert not torch.allclose(reference, agent([turn])[0][0], atol=1e-3)


def test_the_update_takes_advantages_as_they_are(model_dir):
    agent, pool = make_agent(model_dir(), vf_coef=0.0)
    trajectories = online.collect(agent, pool, 2)
    for turn in trajectories[0]:
        turn.advantage = -1.0
    metrics = online.update(agent, torch.optim.SGD(agent.parameters(), lr=0), trajectories, 0.0)
    assert [turn.advantage for turn in online.flatten(trajectories)] == [-1] * 2 + [0] * 6
    assert metrics["losses/policy_loss"] == pytest.approx(2 / 8, abs=1e-4)


def test_the_diff_on_the_variants_page_applies_and_trains(small, tmp_path, monkeypatch):
    (diff,) = re.findall(r"```diff\n(.*?)```", (ROOT / "docs/variants.md").read_text("utf-8"), re.DOTALL)
    source = Path(online.__file__).read_text("utf-8")
    for hunk in re.split(r"^@@.*\n", diff, flags=re.MULTILINE)[1:]:
        lines = hunk.splitlines(keepends=True)
        before, after = ("".join(line[1:] for line in lines if line[0] != other) for other in "+-")
        assert source.count(before) == 1
        source = source.replace(before, after)
    (tmp_path / "mine.py").write_text(source, "utf-8")
    spec = importlib.util.spec_from_file_location("mine", tmp_path / "mine.py")
    monkeypatch.setitem(sys.modules, "mine", mine := importlib.util.module_from_spec(spec))
    spec.loader.exec_module(mine)

    drift = {}
    for weight in 0.0, 30.0:
        run = tmp_path / str(weight)
        mine.main(small(mine, kl_loss_coef=weight, learning_rate=3e-3, total_timesteps=48, run_dir=str(run)))
        drift[weight] = read_lines(run / "metrics.jsonl")[-1]["losses/kl_loss"]
    assert 0 < 3 * drift[30.0] < drift[0.0] and "losses/kl_loss" in (run / "report.html").read_text()


@pytest.mark.parametrize(
    "program",
    re.findall(r"```python\n(.*?)```", (ROOT / "docs/variants.md").read_text("utf-8"), re.DOTALL),
    ids=["linear", "separate"],
)
def test_the_critics_on_the_variants_page_learn(program, small, tmp_path, monkeypatch):
    for name in "Agent", "make_critic":
        monkeypatch.setattr(online, name, getattr(online, name))  # to be put back
    monkeypatch.setattr(
        online, "cli", lambda: online.main(small(online, total_timesteps=48, critic_learning_rate=0.01))
    )
    exec(program, {})
    losses = [row["losses/value_loss"] for row in read_lines(tmp_path / "run/metrics.jsonl")]
    assert losses[-1] < losses[0] and "0.weight" in load_file(tmp_path / "run/adapter/critic.safetensors")


GAME = """
{imports}
from envs.games.guess_number import GuessNumber

class Task(GuessNumber):
    def reset(self, **options):
        return GREETING, super().reset(**options)[1]
"""


@pytest.fixture
def project(tmp_path):
    """A project with a folder named envs."""
    (tmp_path / "envs").mkdir()
    for name in "envs/helpers.py", "envs/tools.py", "common.py":
        (tmp_path / name).write_text('GREETING = "Hello from a sibling"')
    return tmp_path


def check_in(project, *words):
    program = "import sys, envs; print(envs.Pool(sys.argv[1], {}, 1, 0, int(sys.argv[2])).episodes[0].messages)"
    return subprocess.run([sys.executable, "-P", "-c", program, *words], cwd=project, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("module", "is_package", "workers"),
    [
        ("envs.helpers", False, 0),
        ("envs.helpers", True, 1),
        ("helpers", True, 0),
        (".tools", True, 0),
        ("common", False, 1),
    ],
)
def test_a_task_in_a_folder_named_envs_finds_its_siblings(project, module, is_package, workers):
    (project / "envs/task.py").write_text(GAME.format(imports=f"from {module} import GREETING"))
    if is_package:
        (project / "envs/__init__.py").touch()
    result = check_in(project, "envs/task.py:Task", str(workers))
    assert "Hello from a sibling" in result.stdout, result.stderr


@pytest.mark.parametrize("module", ["envs.tools", "envs"])
def test_a_sibling_that_cleanturn_hides_is_explained(project, module):
    (project / "envs/task.py").write_text(GAME.format(imports=f"from {module} import GREETING"))
    assert re.search("has the name of cleanturn's package.*rename", check_in(project, "envs/task.py:Task", "0").stderr)


def test_a_copied_script_beside_a_folder_named_envs_says_how_to_run(project, model_dir):
    (project / "envs/__init__.py").touch()
    (project / "envs/task.py").write_text(GAME.format(imports="from envs.helpers import GREETING"))
    shutil.copy(online.__file__, project)
    words = f"ppo_multiturn.py --env-id envs/task.py:Task --model {model_dir()} --total-timesteps 0 --eval-episodes 1"
    hidden, advised = (
        subprocess.run([sys.executable, *option, *words.split()], cwd=project, capture_output=True, text=True)
        for option in ([], ["-P"])
    )
    assert hidden.stderr.strip().endswith("python -P") and "Evaluation: success" in advised.stdout
