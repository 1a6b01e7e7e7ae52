"""Runs of both scripts that are stopped, killed, starved of disk, damaged, or given extreme input."""

import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

import ppo_multiturn as online
import ppo_offline as offline
from envs import UsageError
from envs.logs import read_log
from envs.run import settings
from tiny import TOY, make_args, read_lines

FIXTURES = Path(__file__).parents[1] / "compat/format-1"
LOG = Path(__file__).parents[1] / "logs/samples" / "messages.jsonl"
SMALL = {
    online: ["--env-id", "GuessNumber-v0", "--num-envs", 4, "--num-steps", 3, "--eval-episodes", 2],
    offline: ["--data", LOG, "--min-effective-turns", 0],
}
both_scripts = pytest.mark.parametrize("script", [online, offline], ids=["online", "offline"])


def length(script, rows):
    """The flags for a run that logs so many rows."""
    return ["--total-timesteps", 12 * rows] if script is online else ["--ppo-rounds", rows - 1]


def new_run(script, model, folder, rows):
    return [*SMALL[script], *length(script, rows), "--model", model, "--quantization", "none", "--run-dir", folder]


def run_flags(script, *flags):
    return script.main(settings.parse(script.Args, [str(flag) for flag in flags]))


def launch(script, flags, setup=None):
    program = [script.__file__] if setup is None else ["-c", f"import {script.__name__} as s\n{setup}\ns.cli()"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([sys.executable, *program, *map(str, flags)], **pipes)


def rows_in(folder):
    return (folder / "metrics.jsonl").read_text().count("\n") if (folder / "metrics.jsonl").exists() else 0


def assert_it_resumes_as_if_never_stopped(script, model, folder):
    rows, whole = rows_in(folder) + 2, folder.with_name("whole")
    run_flags(script, "--resume", folder, *length(script, rows))
    run_flags(script, *new_run(script, model, whole, rows), *(["--no-anneal"] if script is online else []))
    logs = [[row | {"charts/SPS": 0} for row in read_lines(run / "metrics.jsonl")] for run in (whole, folder)]
    assert logs[0] == logs[1] and len(logs[0]) == rows
    for name in "episodes.jsonl", "adapter/adapter_model.safetensors":
        assert (whole / name).read_bytes() == (folder / name).read_bytes()


def long_run(script, model, folder, save_every):
    return new_run(script, model, folder, 1000) + (
        ["--no-anneal", "--save-every", save_every] if script is online else []
    )


@pytest.mark.parametrize(("script", "number"), [(online, signal.SIGINT), (offline, signal.SIGTERM)])
def test_a_signal_saves_and_prints_the_command_while_the_folder_is_locked(script, number, model_dir, tmp_path):
    folder = tmp_path / "my run"
    with launch(script, long_run(script, model_dir(), folder, save_every=1000)) as process:
        while rows_in(folder) < 2:
            assert process.poll() is None
            time.sleep(0.05)
        with pytest.raises(UsageError, match="Another process is writing"):
            run_flags(script, "--resume", folder)
        process.send_signal(number)
        errors = process.communicate()[1]
    assert process.returncode == 130 and "Traceback" not in errors
    assert shlex.split(errors.split("with: ")[-1])[1:] == [script.__file__, "--resume", str(folder)]
    saved = torch.load(folder / "checkpoint.pt", weights_only=True)["progress"]["global_step"]
    assert saved == read_lines(folder / "metrics.jsonl")[-1]["global_step"]
    assert_it_resumes_as_if_never_stopped(script, model_dir(), folder)


@pytest.mark.parametrize(("script", "moment"), [(online, "torch.save"), (online, "replace"), (offline, "replace")])
def test_a_kill_in_the_middle_of_a_save_loses_only_that_save(script, moment, model_dir, tmp_path):
    setup = f"""
import os, pathlib, torch
def die_at_third(real, is_moment, last_act):
    calls = []
    def wrapped(*args):
        calls.extend([1] * is_moment(*args))
        if len(calls) == 3:
            last_act(*args)
            os.kill(os.getpid(), 9)
        return real(*args)
    return wrapped
if {moment == "torch.save"}:
    torch.save = die_at_third(torch.save, lambda *_: True, lambda _, path: path.write_text("half"))
else:  # the adapter is already new, and the checkpoint is not
    pathlib.Path.replace = die_at_third(pathlib.Path.replace, lambda path, _: path.suffix == ".pt", print)
"""
    process = launch(script, long_run(script, model_dir(), tmp_path / "run", save_every=1), setup)
    process.communicate()
    assert process.returncode == -9 and rows_in(tmp_path / "run") == 2
    assert_it_resumes_as_if_never_stopped(script, model_dir(), tmp_path / "run")


@both_scripts
def test_a_full_disk_leaves_the_last_good_checkpoint(script, model_dir, tmp_path):
    # Room for the first checkpoint, but not for the next, which has the optimiser's state too.
    setup = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (600_000, 600_000))"
    process = launch(script, long_run(script, model_dir(), tmp_path / "run", save_every=1), setup)
    errors = process.communicate()[1]
    assert re.search("error: Cannot write.*disk full.*--resume", errors) and "Traceback" not in errors
    assert_it_resumes_as_if_never_stopped(script, model_dir(), tmp_path / "run")


def test_running_out_of_memory_names_the_flags(model_dir, tmp_path):
    setup = "import torch; s.update = lambda *_: torch.empty(2**60, dtype=torch.uint8)"
    errors = launch(online, new_run(online, model_dir(), tmp_path, 2), setup).communicate()[1]
    assert "error: Out of memory. Lower --micro-batch-tokens" in errors and "Traceback" not in errors


def released_run(script, tmp_path):
    """A copy of a run that the first release stored, with its base model."""
    folder = shutil.copytree(FIXTURES / script.__name__, tmp_path / "run")
    for file in folder.rglob("*.json"):
        file.write_text(file.read_text("utf-8").replace('"BASE"', json.dumps(str(FIXTURES / "base"))), "utf-8")
    return folder


@both_scripts
def test_format_version_1_opens(script, tmp_path, released):
    folder = released_run(script, tmp_path)
    stored, rows = json.loads((folder / "summary.json").read_text()), read_lines(folder / "metrics.jsonl")
    log = read_log([folder])
    assert log.returns() == [episode["reward"] for episode in read_lines(folder / "episodes.jsonl")]
    assert all(reply["logprob"] < 0 and reply["content"] in reply["actions"] for reply in log.replies())
    flags = ["--init-adapter", folder / "adapter", "--total-timesteps", 0, "--num-envs", 4, "--eval-episodes", 20]
    now, then = (
        run_flags(player, *flags, "--device", "cpu", "--run-dir", tmp_path / player.__name__)["final_eval"]
        for player in (online, released("ppo_multiturn"))
    )
    assert now == then
    assert now == stored["final_eval"] or torch.__version__ < "2.13"  # older ones draw other samples from a seed
    assert run_flags(script, "--resume", folder, *length(script, len(rows) + 1))["global_step"] > stored["global_step"]
    assert read_lines(folder / "metrics.jsonl")[:-1] == rows


class Trap:
    def __init__(self, folder):
        self.folder = folder

    def __reduce__(self):
        return os.mkdir, (str(self.folder),)


@both_scripts
@pytest.mark.parametrize("damage", ["cut", "one byte", "code"])
def test_a_corrupt_checkpoint_is_refused_and_runs_nothing(script, damage, tmp_path):
    file = released_run(script, tmp_path) / "checkpoint.pt"
    content = bytearray(file.read_bytes())
    weights = torch.load(file, weights_only=True)["critic"]["1.weight"].numpy().tobytes()
    content[content.index(weights) + 5] ^= 1
    file.write_bytes(content[:1000] if damage == "cut" else content)
    if damage == "code":
        torch.save({"format_version": 1, "progress": Trap(tmp_path / "ran")}, file)
    with pytest.raises(UsageError, match=r"checkpoint\.pt is damaged"):
        run_flags(script, "--resume", file.parent)
    assert not (tmp_path / "ran").exists()


@both_scripts
def test_an_adapter_of_another_model_or_a_damaged_one_is_refused(script, model_dir, tmp_path):
    adapter = released_run(online, tmp_path) / "adapter"
    flags = [*SMALL[script], "--init-adapter", adapter, "--action-mode", "generate", "--run-dir", tmp_path / "new"]
    with pytest.raises(UsageError, match="adapter of another base model"):
        run_flags(script, *flags, "--model", model_dir())
    with pytest.raises(UsageError, match="of another base model"):  # the same name, other shapes
        run_flags(script, *flags, "--model", shutil.copytree(model_dir(), tmp_path / "base"))
    (adapter / "adapter_model.safetensors").write_text("half")
    with pytest.raises(UsageError, match="is damaged"):
        run_flags(script, *flags)


@both_scripts
def test_a_models_own_code_never_runs(script, model_dir, tmp_path):
    model = shutil.copytree(model_dir(), tmp_path / "model")
    (model / "own.py").write_text(f"import os\nos.mkdir({str(tmp_path / 'ran')!r})")
    classes = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    (model / "config.json").write_text(json.dumps({"model_type": "own", "auto_map": classes}))
    with pytest.raises(UsageError, match="custom code"):
        run_flags(script, *new_run(script, model, tmp_path / "run", 2))
    assert not (tmp_path / "ran").exists()


def extreme(model, folder, **kwargs):
    env = {"env_id": f"{TOY}:Extreme", "env_kwargs": json.dumps(kwargs), "eval_episodes": 1}
    return online.main(make_args(model, num_envs=1, num_steps=2, total_timesteps=4, run_dir=str(folder), **env))


@pytest.mark.parametrize(
    "kwargs",
    [
        {"observation": ""},
        {"observation": "🙂 שלום 你好 \ud83d", "actions": ["是", "🙂🙂"]},
        {"actions": []},
        {"actions": ["red", "red", "", "blue"]},
        {"actions": 1000},
    ],
    ids=["empty observation", "other scripts", "no actions", "repeated actions", "1,000 actions"],
)
def test_extreme_input_trains_online_and_then_offline(kwargs, model_dir, tmp_path):
    extreme(model_dir(), tmp_path / "online", **kwargs)
    flags = ["--model", model_dir(), "--quantization", "none", "--bc-epochs", 1, "--ppo-rounds", 1]
    run_flags(offline, *flags, "--data", tmp_path / "online", "--run-dir", tmp_path / "offline")
    for row in read_lines(tmp_path / "online/metrics.jsonl") + read_lines(tmp_path / "offline/metrics.jsonl"):
        assert row["losses/skipped_steps"] == 0 and row["losses/grad_norm"] > 0


def test_a_megabyte_observation_is_refused_at_the_stated_limit(model_dir, tmp_path):
    with pytest.raises(UsageError, match=r"204\d fit.*--max-context-tokens"):
        extreme(model_dir(), tmp_path, observation="go north, ", times=100_000)
    log = tmp_path / "log.json"
    log.write_text(json.dumps([{"prompt": "go north, " * 100_000, "response": "go", "reward": 1}]))
    with pytest.raises(UsageError, match="--max-context-tokens"):
        run_flags(offline, "--data", log, "--model", model_dir(), "--dry-run")


def test_an_episode_that_never_ends_is_cut_at_the_stated_limit(model_dir, tmp_path, capsys):
    assert extreme(model_dir(), tmp_path, turns=None)["final_eval"]["mean_length"] == 1000
    assert capsys.readouterr().err.count("cut at 1,000 turns") == 1
