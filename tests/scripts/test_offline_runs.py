"""The offline script as users run it."""

import ast
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import ppo_multiturn as online
import ppo_offline as offline
from envs import UsageError
from envs.__main__ import record
from envs.logs import read_log
from envs.run import settings
from tiny import SMALL, TOY, read_lines

SAMPLES = Path(__file__).parents[1] / "logs/samples"
PUBLIC = Path(__file__).parents[3] / "shared/logs"
GAMBLE = f"{TOY}:Gamble"
SMALL_ONLINE = ["--num-envs", 4, "--num-steps", 3, "--total-timesteps", 24, "--eval-episodes", 200]


def run_flags(*flags, script=offline):
    return script.main(settings.parse(script.Args, [str(flag) for flag in flags]))


def checkpoint(run):
    return torch.load(Path(run, "checkpoint.pt"), weights_only=True)


@pytest.fixture(scope="module")
def tiny(model_dir):
    return ["--model", model_dir(), "--quantization", "none", "--lora-rank", 4, "--learning-rate", 3e-3]


@pytest.fixture(scope="module")
def gamble_log(tmp_path_factory):
    path = tmp_path_factory.mktemp("gamble") / "log.jsonl"
    record(GAMBLE, path, episodes=600)
    return path


@pytest.fixture(scope="module")
def finished_run(tiny, gamble_log, tmp_path_factory):
    run = tmp_path_factory.mktemp("finished")
    run_flags(*tiny, "--data", gamble_log, "--env-id", GAMBLE, "--eval-episodes", 200, "--run-dir", run)
    return run


def test_the_scripts_share_their_agent_to_the_letter():
    def definitions(script):
        text = Path(script.__file__).read_text("utf-8")
        lines, found = text.splitlines(), {}
        for node in ast.parse(text).body:
            if isinstance(node, ast.FunctionDef | ast.ClassDef | ast.Assign):
                first = min(part.lineno for part in [node, *getattr(node, "decorator_list", [])])
                found[getattr(node, "name", None) or ast.unparse(node.targets[0])] = lines[first - 1 : node.end_lineno]
        return found

    first, second = definitions(online), definitions(offline)
    common = first.keys() & second.keys()
    assert {
        "Turn",
        "ActorCritic",
        "Prompter",
        "PrefixTree",
        "load_model",
        "Agent",
        "evaluate",
        "build",
        "save",
    } <= common
    own = {"Args", "Progress", "assign_advantages", "ppo_loss", "minibatches", "backward", "update", "train"}
    own |= {"flatten", "explained_variance", "summarize", "resolve", "main"}
    assert {name for name in common if first[name] != second[name]} == own


def test_ppo_finds_the_policy_that_neither_the_log_nor_its_best_episodes_show(finished_run, tiny, gamble_log, tmp_path):
    summary = json.loads((finished_run / "summary.json").read_text())
    assert summary["bc_eval"]["mean_return"] == pytest.approx(0.267, abs=0.08)
    assert summary["final_eval"]["mean_return"] > 0.6
    flags = ["--env-id", GAMBLE, "--min-return", 1, "--ppo-rounds", 0, "--run-dir", tmp_path]
    filtered = run_flags(*tiny, "--data", gamble_log, *flags)
    assert filtered["final_eval"] == filtered["bc_eval"] and filtered["final_eval"]["mean_return"] < 0.45


def test_the_clone_can_stand_in_for_logged_probabilities(tiny, gamble_log, tmp_path, capsys):
    episodes = read_lines(gamble_log)
    for message in (message for episode in episodes for message in episode["messages"]):
        message.pop("logprob", None)
    (tmp_path / "log.json").write_text(json.dumps(episodes))
    summary = run_flags(*tiny, "--data", tmp_path / "log.json", "--env-id", GAMBLE, "--run-dir", tmp_path / "run")
    assert "is the frozen clone" in capsys.readouterr().out
    assert summary["final_eval"]["mean_return"] > 0.6


def test_the_environment_only_reports(finished_run, tiny, gamble_log, tmp_path):
    summary = run_flags(*tiny, "--data", gamble_log, "--run-dir", tmp_path)
    assert summary["initial_eval"] is summary["bc_eval"] is summary["final_eval"] is None
    torch.testing.assert_close(checkpoint(tmp_path)["adapter"], checkpoint(finished_run)["adapter"], atol=0, rtol=0)


def test_run_folder_and_docs(finished_run):
    rows = read_lines(finished_run / "metrics.jsonl")
    assert [row["global_step"] for row in rows] == [rows[0]["global_step"] * n for n in range(1, len(rows) + 1)]
    assert all(row["losses/initial_log_ratio"] < 1e-4 for row in rows[1:])
    assert rows[-1]["losses/behaviour_kl"] > rows[1]["losses/behaviour_kl"] > 0
    assert rows[-1]["charts/effective_turns"] < 0.6 * rows[0]["global_step"]
    assert len(read_lines(finished_run / "episodes.jsonl")) == 600
    page = (Path(offline.__file__).parent / "docs/ppo_offline.md").read_text("utf-8")
    flags = [f"--{name.replace('_', '-')}" for name in vars(offline.Args())]
    assert [name for name in [*flags, *rows[0], *rows[-1]] if f"`{name}" not in page] == []


def test_a_policy_goes_from_offline_to_online_and_its_episodes_come_back(finished_run, tmp_path, capsys):
    flags = ["--init-adapter", finished_run / "adapter", "--env-id", GAMBLE, "--run-dir", tmp_path / "online"]
    summary = run_flags(*flags, *SMALL_ONLINE, "--num-envs", 16, "--total-timesteps", 48, script=online)
    assert summary["initial_eval"] == json.loads((finished_run / "summary.json").read_text())["final_eval"]
    assert "warm-up" not in capsys.readouterr().out
    flags = ["--init-adapter", tmp_path / "online/adapter", "--bc-epochs", 0, "--run-dir", tmp_path / "back"]
    summary = run_flags("--data", tmp_path / "online", finished_run / "episodes.jsonl", *flags, "--ppo-rounds", 1)
    assert summary["data"]["episodes"] == 600 + len(read_lines(tmp_path / "online/episodes.jsonl"))
    assert "given by the logged probabilities." in capsys.readouterr().out


def test_rounds_that_hurt_the_held_out_episodes_are_undone(tiny, tmp_path):
    def episodes(wins):
        return [
            {"prompt": "go", "response": reply, "reward": wins(number) == reply}
            for number, reply in enumerate(["red", "blue"] * 100)
        ]

    log = tmp_path / "log.json"
    log.write_text(json.dumps(episodes(lambda _: "red")))
    held_out = read_log([log]).held_out(0.1, seed=1)
    log.write_text(json.dumps(episodes(lambda number: "blue" if number in held_out else "red")))
    summary = run_flags(*tiny, "--data", log, "--run-dir", tmp_path / "ppo")
    assert (summary["rounds"], summary["kept_round"]) == (2, 0) and "held-out" in summary["stopped"]
    run_flags(*tiny, "--data", log, "--run-dir", tmp_path / "clone", "--ppo-rounds", 0, "--bc-epochs", 1)
    files = [(tmp_path / run / "adapter/adapter_model.safetensors").read_bytes() for run in ("ppo", "clone")]
    assert files[0] == files[1]


def test_it_stops_when_few_turns_support_the_policy(tiny, gamble_log, tmp_path):
    summary = run_flags(*tiny, "--data", gamble_log, "--min-effective-turns", 550, "--run-dir", tmp_path)
    assert all(row["charts/effective_turns"] >= 550 for row in read_lines(tmp_path / "metrics.jsonl")[1:])
    assert int(re.match(r"only (\d+) effective turns", summary["stopped"])[1]) < 550 and summary["rounds"] < 4


def test_long_replies_keep_weight_one_and_are_held_by_kl(tiny, tmp_path):
    replies = ["a long thought, then red", "a long thought, then blue"] * 30
    log = tmp_path / "log.json"
    log.write_text(json.dumps([{"prompt": "go", "response": reply, "reward": "red" in reply} for reply in replies]))
    flags, drift = [*tiny, "--data", log, "--held-out", 0, "--ppo-rounds", 4], []
    for name, penalty in ("held", []), ("free", ["--kl-coef", 0]):
        run_flags(*flags, *penalty, "--run-dir", tmp_path / name)
        last = read_lines(tmp_path / name / "metrics.jsonl")[-1]
        assert last["charts/effective_turns"] == 60
        drift.append(last["losses/behaviour_kl"])
    assert drift[0] < drift[1] / 2


@pytest.mark.parametrize("last_pass", [1, 3])
def test_a_resumed_run_equals_the_uninterrupted_one(model_dir, tmp_path, monkeypatch, last_pass):
    log, whole, broken, update = tmp_path / "log.jsonl", tmp_path / "whole", tmp_path / "broken", offline.update
    record("GuessNumber-v0", log, episodes=20)
    flags = ["--model", model_dir(), "--data", log, "--action-mode", "generate", "--ppo-rounds", 3, "--patience", 3]
    flags += ["--env-id", "GuessNumber-v0", "--eval-episodes", 4, "--learning-rate", 1e-3, "--min-effective-turns", 0]
    flags += ["--bc-epochs", 2]
    run_flags(*flags, "--run-dir", whole)
    monkeypatch.setattr(offline, "update", lambda *inputs: sys.exit() if inputs[3] == last_pass else update(*inputs))
    with pytest.raises(SystemExit):
        run_flags(*flags, "--run-dir", broken)
    log.unlink()
    script = shutil.copy(offline.__file__, tmp_path / "mine.py")  # which also shows that a copy runs alone
    result = subprocess.run([sys.executable, script, "--resume", broken], capture_output=True, text=True, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    for part in "adapter", "critic":
        torch.testing.assert_close(checkpoint(broken)[part], checkpoint(whole)[part], atol=0, rtol=0)
    assert (broken / "summary.json").read_text() == (whole / "summary.json").read_text()
    logs = [[row | {"charts/SPS": 0} for row in read_lines(run / "metrics.jsonl")] for run in (whole, broken)]
    assert logs[0] == logs[1]


def test_with_no_data_it_records_its_own(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(offline, "DEMO_TURNS", 200)
    summary = run_flags(*tiny, "--eval-episodes", 1, "--ppo-rounds", 1, "--run-dir", tmp_path)
    assert 200 <= summary["data"]["turns"] < 264 and summary["final_eval"]["episodes"] == 1
    assert "red ball" in read_lines(tmp_path / "episodes.jsonl")[0]["messages"][0]["content"]


def test_equal_returns_leave_only_cloning(tiny, tmp_path, capsys):
    summary = run_flags(*tiny, "--data", SAMPLES / "messages.jsonl", "--min-return", 1, "--run-dir", tmp_path)
    assert summary["rounds"] == 0 and "nothing to compare" in capsys.readouterr().err


@pytest.mark.parametrize(("epsilon", "rounds", "kl_coef"), [(0, 0, 2), (0.1, 1, 2), (0.6, 1, 0.03)])
def test_the_fewer_alternatives_a_log_tried_the_less_ppo_may_move(tiny, tmp_path, capsys, epsilon, rounds, kl_coef):
    record("BabyAI-GoToObj-v0", tmp_path / "log.jsonl", policy="expert", epsilon=epsilon, episodes=6)
    summary = run_flags(*tiny, "--data", tmp_path / "log.jsonl", "--ppo-rounds", 1, "--run-dir", tmp_path / "run")
    assert summary["rounds"] == rounds and ("no alternatives" in capsys.readouterr().err) == (not rounds)
    assert json.loads((tmp_path / "run/args.json").read_text())["kl_coef"] == kl_coef


@pytest.mark.parametrize(("returns", "expert"), [((0.9, 0.95), True), ((-10, -11), True), ((0, 0.95), False)])
def test_without_probabilities_an_expert_is_known_by_its_returns(tiny, tmp_path, capsys, returns, expert):
    messages = [{"role": "user", "content": "Go."}, {"role": "assistant", "content": "left"}]
    (tmp_path / "log.json").write_text(json.dumps([{"messages": messages, "reward": value} for value in 2 * returns]))
    run_flags(*tiny, "--data", tmp_path / "log.json", "--ppo-rounds", 1, "--run-dir", tmp_path / "run")
    settled = json.loads((tmp_path / "run/args.json").read_text())
    assert (settled["kl_coef"], settled["bc_epochs"]) == ((2, 3) if expert else (0.03, 1))
    printed = capsys.readouterr().out
    assert ("returns hardly vary" in printed) == ("cloning alone" in printed) == expert


def test_dry_run_shows_and_counts_without_weights(model_dir, tmp_path, monkeypatch, capsys):
    monkeypatch.delattr(offline, "load_model")
    monkeypatch.chdir(tmp_path)
    flags = ["--model", model_dir(), "--data", SAMPLES / "loss-flags.json", "--dry-run"]
    run_flags(*flags)
    shown = capsys.readouterr().out
    assert re.findall(r"assistant\n\[\[(.*?)\]\]", shown) == ["go north<|im_end|>", "open door<|im_end|>"]
    assert "assistant\nOK<|im_end|>" in shown and list(tmp_path.iterdir()) == []
    counts = json.loads(shown.splitlines()[-1])
    assert [counts[name] for name in ("episodes", "turns", "mean_return", "overflow_turns")] == [3, 6, 0.5, 0]
    replies = ["go north", "open door", "go west", "go south", "wait", "open door"]
    tokenizer = offline.transformers.AutoTokenizer.from_pretrained(model_dir())
    assert counts["trained_tokens"] == sum(len(tokenizer.encode(reply)) + 1 for reply in replies)
    chats = [
        e["messages"][:end] for e in read_log([SAMPLES / "loss-flags.json"]) for end in range(3, len(e["messages"]), 2)
    ]
    lengths = [len(tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]) for chat in chats]
    assert counts["context_tokens"] == sum(lengths)
    limit = sorted(lengths)[3]
    assert run_flags(*flags, "--max-context-tokens", limit)["overflow_turns"] == sum(n > limit for n in lengths) > 0
    assert "turns overflow the context" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--data LOGS/bad-missing-reward.jsonl", "line 2"),
        ("--data LOGS/messages.jsonl --action-mode score", "--action-mode generate"),
        ("--data LOGS/messages.jsonl --max-context-tokens 3", "all 6 turns do not fit --max-context-tokens"),
        ("--data LOGS/messages.jsonl --bc-epochs 0 --ppo-rounds 0", "Nothing to train"),
        ("--data LOGS/messages.jsonl --held-out 2", "between 0 and 1"),
        ("--data LOGS/messages.jsonl --env-id Nope-v0", "Unknown environment"),
        ("--data LOGS/messages.jsonl --run-dir RUN", "already exists"),
        ("--resume RUN --clip-coef 0.01", "This run has --clip-coef"),
    ],
)
def test_bad_input_is_refused_before_the_model_loads(flags, message, tiny, finished_run, monkeypatch):
    monkeypatch.delattr(offline, "Agent")
    with pytest.raises(UsageError, match=message):
        run_flags(*tiny, *flags.replace("RUN", str(finished_run)).replace("LOGS", str(SAMPLES)).split())


def test_one_script_does_not_resume_the_others_run(finished_run):
    with pytest.raises(UsageError, match="--init-adapter"):
        run_flags("--resume", finished_run, script=online)


@pytest.mark.skipif(not PUBLIC.exists(), reason="the public tau-bench and FireAct logs are not beside this checkout")
def test_public_logs(tmp_path):
    tokenizer = offline.transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    sizes = SMALL | {"num_hidden_layers": 1, "vocab_size": len(tokenizer), "max_position_embeddings": 8192}
    offline.transformers.LlamaForCausalLM(offline.transformers.LlamaConfig(**sizes)).save_pretrained(tmp_path / "model")
    tokenizer.save_pretrained(tmp_path / "model")
    flags = ["--model", tmp_path / "model", "--quantization", "none", "--bc-epochs", 1, "--max-new-tokens", 16]

    tau = PUBLIC / "tau-bench-airline.json"
    summary = run_flags(*flags, "--data", tau, "--ppo-rounds", 1, "--run-dir", tmp_path / "tau")
    turns = sum(
        message["role"] == "assistant" for episode in json.loads(tau.read_bytes()) for message in episode["traj"]
    )
    assert (summary["data"]["turns"], summary["data"]["mean_return"], summary["rounds"]) == (turns, 5 / 12, 1)

    fireact = [*flags, "--data", PUBLIC / "fireact-hotpotqa.jsonl", "--run-dir", tmp_path / "fireact"]
    with pytest.raises(UsageError, match="no reward"):
        run_flags(*fireact)
    assert run_flags(*fireact, "--ppo-rounds", 0)["global_step"] > 0
    assert not (tmp_path / "fireact/adapter/critic.safetensors").exists()
