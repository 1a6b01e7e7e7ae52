"""Whole runs: their files, learning, resuming, and the errors that users meet."""

import json
import os
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import peft
import pytest
import torch
import transformers
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import ppo_multiturn as ppo
from envs import UsageError
from envs.run import settings
from tiny import TOY, make_agent, make_args, read_lines

SMALL = "--num-envs 4 --num-steps 3 --num-minibatches 2 --total-timesteps 24 --eval-episodes 4 --device cpu"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
METRICS = (
    "charts/episodic_return charts/success_rate charts/SPS losses/policy_loss losses/value_loss losses/entropy "
    "losses/approx_kl losses/clipfrac losses/explained_variance losses/initial_log_ratio"
)


def run_script(*flags, script=ppo.__file__, **options):
    command = [sys.executable, script, *map(str, flags)]
    return subprocess.run(command, capture_output=True, text=True, timeout=600, **options)


def run_flags(*flags):
    return ppo.main(settings.parse(ppo.Args, [str(flag) for flag in flags]))


def checkpoint(run):
    return torch.load(Path(run, "checkpoint.pt"), weights_only=True)


@pytest.fixture(scope="module")
def finished_run(model_dir, tmp_path_factory):
    run = tmp_path_factory.mktemp("finished")
    settings = {"env_kwargs": '{"high": 3}', "history_turns": 1, "learning_rate": 0.01, "eval_episodes": 20}
    ppo.main(make_args(model_dir("gpt2"), run_dir=str(run), num_steps=4, total_timesteps=48, **settings))
    return run


def test_run_folder(finished_run):
    metrics, episodes = read_lines(finished_run / "metrics.jsonl"), read_lines(finished_run / "episodes.jsonl")
    assert [row["global_step"] for row in metrics] == [16, 32, 48]
    events = EventAccumulator(str(finished_run)).Reload()
    for name in METRICS.split():
        assert [event.value for event in events.Scalars(name)] == pytest.approx([row[name] for row in metrics])
    assert len(episodes) == sum(row["charts/episodes"] for row in metrics) > 0
    reply = episodes[0]["messages"][2]
    assert reply["actions"] == ["1", "2", "3"] and reply["content"] in reply["actions"] and reply["logprob"] < 0
    summary = json.loads((finished_run / "summary.json").read_text())
    assert summary["global_step"] == 48 and summary["initial_eval"]["episodes"] == 20
    assert summary["final_eval"]["success_rate"] == summary["final_eval"]["mean_return"] > 0
    settings = json.loads((finished_run / "args.json").read_text())
    assert settings["action_mode"] == "score" and settings["versions"]["peft"] == peft.__version__


def test_every_flag_and_metric_is_documented(finished_run):
    page = (Path(ppo.__file__).parent / "docs/ppo_multiturn.md").read_text(encoding="utf-8")
    flags = [f"--{name.replace('_', '-')}" for name in vars(ppo.Args())]
    assert [name for name in [*flags, *read_lines(finished_run / "metrics.jsonl")[0]] if f"`{name}" not in page] == []


def test_adapter_is_the_same_policy_in_plain_peft(model_dir, finished_run):
    base = transformers.AutoModelForCausalLM.from_pretrained(model_dir("gpt2"))
    model = peft.PeftModel.from_pretrained(base, finished_run / "adapter")
    tokenizer = transformers.AutoTokenizer.from_pretrained(finished_run / "adapter")
    agent, pool = make_agent(model_dir("gpt2"), trained=False, init_adapter=str(finished_run / "adapter"))
    episode = pool.episodes[0]
    inputs = tokenizer.apply_chat_template(episode.messages, add_generation_prompt=True, return_tensors="pt")
    digits = tokenizer.convert_tokens_to_ids(episode.actions)
    (policy,), _, values = agent([agent.prompter.turn(episode.messages, episode.actions)])
    torch.testing.assert_close(policy, model(**inputs).logits[0, -1, digits].log_softmax(0), atol=1e-4, rtol=0)
    with model.disable_adapter():
        assert (policy - model(**inputs).logits[0, -1, digits].log_softmax(0)).abs().max() > 0.01
    assert values.item() != 0  # the critic came along


def test_evaluating_an_adapter_needs_no_other_flag(finished_run, tmp_path):
    flags = ["--total-timesteps", 0, "--eval-episodes", 20, "--num-envs", 4, "--run-dir", tmp_path, "--device", "cpu"]
    summary = run_flags("--init-adapter", finished_run / "adapter", *flags)
    assert summary["global_step"] == 0
    assert summary["final_eval"] == json.loads((finished_run / "summary.json").read_text())["final_eval"]


def test_an_adapter_never_picks_code_to_run(model_dir, tmp_path):
    ppo.main(make_args(model_dir(), env_id=f"{TOY}:Scripted", run_dir=str(tmp_path), total_timesteps=0))
    with pytest.raises(UsageError, match="--env-id"):
        settings.parse(ppo.Args, ["--init-adapter", str(tmp_path / "adapter")])


def test_kl_starts_at_zero_from_an_adapter_and_its_penalty_adapts(finished_run, tmp_path):
    flags = ["--kl-coef", 0.1, "--adaptive-kl", 50, "--learning-rate", 0.01, "--run-dir", tmp_path]
    run_flags("--init-adapter", finished_run / "adapter", *SMALL.split(), *flags)
    first, second = read_lines(tmp_path / "metrics.jsonl")
    assert abs(first["losses/reference_kl"]) < 1e-5 < abs(second["losses/reference_kl"])
    assert [first["charts/kl_coef"], second["charts/kl_coef"]] == pytest.approx([0.1, 0.08])


def test_critic_warm_up_leaves_the_policy_alone(model_dir, tmp_path):
    args = make_args(model_dir(), env_id=f"{TOY}:Scripted", critic_warmup=2, run_dir=str(tmp_path))

    def policy_moved():
        return any(weight.any() for name, weight in checkpoint(tmp_path)["adapter"].items() if "lora_B" in name)

    ppo.main(args)
    assert not policy_moved() and checkpoint(tmp_path)["critic"]["3.weight"].any()
    ppo.main(replace(args, resume=str(tmp_path), total_timesteps=36))
    assert policy_moved()


def test_an_adapter_without_a_critic_gets_a_warm_up(finished_run, tmp_path, capsys):
    adapter = shutil.copytree(finished_run / "adapter", tmp_path / "adapter")
    flags = [*SMALL.split(), "--init-adapter", adapter, "--learning-rate", 0.01]
    run_flags(*flags, "--run-dir", tmp_path / "with")
    assert "warm-up" not in capsys.readouterr().out
    (adapter / "critic.safetensors").unlink()
    run_flags(*flags, "--run-dir", tmp_path / "without")
    assert "warm-up" in capsys.readouterr().out
    start, moved, held = (checkpoint(run)["adapter"] for run in (finished_run, tmp_path / "with", tmp_path / "without"))
    assert all(torch.equal(held[name], start[name]) and not torch.equal(moved[name], start[name]) for name in start)
    assert (tmp_path / "without/adapter/critic.safetensors").exists()


@pytest.mark.parametrize(("gamma", "learns"), [(0.9, True), (0.0, False)])
def test_credit_reaches_an_action_three_turns_before_its_reward(model_dir, tmp_path, gamma, learns):
    settings = {"num_envs": 16, "num_steps": 4, "total_timesteps": 1920, "eval_episodes": 100, "save_every": 100}
    args = make_args(model_dir(), env_id=f"{TOY}:DelayedReward", gamma=gamma, **settings)
    summary = ppo.main(replace(args, learning_rate=3e-3, run_dir=str(tmp_path)))
    assert summary["initial_eval"]["success_rate"] < 0.7
    assert (summary["final_eval"]["success_rate"] >= 0.9) == learns  # with gamma 0 the reward cannot travel back


@pytest.mark.parametrize(
    ("architecture", "mode", "quantization"), [("llama", "generate", "nf4"), ("t5", "score", "none")]
)
def test_a_resumed_run_equals_the_uninterrupted_one(model_dir, tmp_path, monkeypatch, architecture, mode, quantization):
    settings = {"total_timesteps": 60, "save_every": 2, "kl_coef": 0.1, "adaptive_kl": 0.01, "learning_rate": 0.01}
    args = make_args(model_dir(architecture), action_mode=mode, quantization=quantization, **settings)
    whole, broken, iterate = tmp_path / "whole", tmp_path / "broken", ppo.iterate
    ppo.main(replace(args, run_dir=str(whole)))
    monkeypatch.setattr(ppo, "iterate", lambda *inputs: sys.exit() if inputs[-1].iteration == 3 else iterate(*inputs))
    with pytest.raises(SystemExit):  # one iteration past the last checkpoint, in the middle of episodes
        ppo.main(replace(args, run_dir=str(broken)))
    result = run_script("--resume", broken)
    assert result.returncode == 0, result.stderr

    for part in "adapter", "critic", "reference":
        torch.testing.assert_close(checkpoint(broken)[part], checkpoint(whole)[part], atol=0, rtol=0)
    for name in "episodes.jsonl", "summary.json":
        assert (broken / name).read_text() == (whole / name).read_text()
    logs = [[row | {"charts/SPS": 0} for row in read_lines(run / "metrics.jsonl")] for run in (whole, broken)]
    assert logs[0] == logs[1]
    assert [e.step for e in EventAccumulator(str(broken)).Reload().Scalars("charts/SPS")] == [12, 24, 36, 48, 60]


def test_a_failed_save_leaves_the_last_checkpoint(finished_run, tmp_path, monkeypatch):
    run = shutil.copytree(finished_run, tmp_path / "run")
    monkeypatch.setattr(torch, "save", lambda _, path: (path.write_text("half"), sys.exit()))
    with pytest.raises(SystemExit):
        run_flags("--resume", run, "--total-timesteps", 64)
    assert (run / "checkpoint.pt").read_bytes() == (finished_run / "checkpoint.pt").read_bytes()


def test_the_script_runs_alone_in_another_folder_without_noise(model_dir, tmp_path):
    script = shutil.copy(ppo.__file__, tmp_path / "mine.py")
    result = run_script(
        "--model", model_dir("gpt2"), "--quantization", "int8", *SMALL.split(), script=script, cwd=tmp_path
    )
    assert result.returncode == 0, result.stderr
    assert "4 environments x 3 turns = 12 turns an iteration" in result.stdout
    assert [line for line in result.stderr.splitlines() if line and not line.startswith("Training")] == []
    assert len(list(tmp_path.glob("runs/*/summary.json"))) == 1


def test_track_logs_to_wandb(model_dir, tmp_path):
    offline = os.environ | {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
    flags = ["--model", model_dir(), "--env-id", "GuessNumber-v0", "--track", *SMALL.split()]
    result = run_script(*flags, cwd=tmp_path, env=offline)
    assert result.returncode == 0, result.stderr
    assert b"losses/approx_kl" in next(tmp_path.glob("wandb/offline-run-*/*.wandb")).read_bytes()


@pytest.mark.parametrize(
    "flags",
    [
        '--env-kwargs {"max_steps":4}',
        f"--model {SMOL} --env-id GuessNumber-v0",
        f"--model {SMOL} --env-id GuessNumber-v0 --quantization none --action-mode generate",
    ],
)
def test_real_models(tmp_path, flags):
    run_flags(*SMALL.split(), "--num-envs", 2, "--total-timesteps", 12, "--run-dir", tmp_path, *flags.split())
    for row in read_lines(tmp_path / "metrics.jsonl"):
        assert row["losses/initial_log_ratio"] < 1e-4 and row["losses/approx_kl"] > 0


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--env-id Nope-v0", "Unknown environment Nope-v0.*--env-id"),
        ("--env-id nowhere:Nope-v0", "Cannot import nowhere"),
        ("--env-id missing.py:Game", "no file missing.py"),
        (f"--env-id {TOY}:Nope", "no class Nope"),
        (f"--env-id {TOY}:Broken", "missing 1 required.*--env-kwargs"),
        (f"--env-id {TOY}:NotGymnasium", "subclass of gymnasium.Env"),
        ("--env-id CartPole-v1", "observation is not a string"),
        ('--env-id GuessNumber-v0 --env-kwargs {"trys":3}', "trys.*--env-kwargs"),
        ('--env-id GuessNumber-v0 --env-kwargs {"tries":0}', "tries >= 1"),
        ('--env-kwargs {"colour":3}', "colour.*--env-kwargs"),
        ("--env-kwargs tries=3", "not a JSON object"),
        ("--num-envs 0", "--num-envs is 0"),
        ("--num-envs 1 --num-steps 2 --num-minibatches 3", "Lower --num-minibatches"),
        ("--total-timesteps 5", "raise --total-timesteps"),
        ("--gamma 1.5", "between 0 and 1"),
        ("--learning-rate nan", "--learning-rate is nan"),
        ("--adaptive-kl 1", "--kl-coef"),
        ("--device cuda:99", "use --device cpu"),
        ("--device gpu", "Unknown device"),
        ("--init-adapter nowhere", "holds no adapter"),
        ("--resume nowhere", "does not exist"),
        ("--run-dir RUN", "already exists.*--resume"),
        ("--resume RUN --gamma 0.5", "This run has --gamma 0.99"),
    ],
)
def test_bad_input_is_refused_before_the_model_loads(flags, message, finished_run, monkeypatch):
    monkeypatch.delattr(ppo, "Agent")
    with pytest.raises(UsageError, match=message):
        run_flags(*flags.replace("RUN", str(finished_run)).split())


@pytest.mark.parametrize(("fault", "message"), [("nan", "reward is nan"), ("no actions", "--action-mode generate")])
def test_a_faulty_environment_leaves_the_run_folder_free(model_dir, tmp_path, fault, message):
    env = {"env_id": f"{TOY}:Broken", "env_kwargs": json.dumps({"fault": fault})}
    with pytest.raises(UsageError, match=message):
        ppo.main(make_args(model_dir(), run_dir=str(tmp_path), **env))
    assert [entry.name for entry in tmp_path.iterdir()] in ([], [".lock"])


def test_an_error_is_one_line(tmp_path):
    result = run_script("--model", "no-such-model", cwd=tmp_path, env=os.environ | {"HF_HUB_OFFLINE": "1"})
    assert result.returncode == 1 and result.stderr.count("\n") == 1
    assert result.stderr.startswith("error: Cannot load no-such-model") and "--model" in result.stderr


def test_runs_that_start_together_get_folders_of_their_own():
    folders = {ppo.settings.normalize(vars(ppo.Args()), False)["run_dir"] for _ in range(3)}
    assert len(folders) == 3
