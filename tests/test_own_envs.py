"""What helps users bring an environment: prompts, words for a game, the examples, and `python -m envs`."""

import io
import json
import re
import subprocess
import sys
from pathlib import Path

import gymnasium as gym
import pytest
import transformers

import envs
import ppo_multiturn as ppo
from envs import Pool, UsageError, contract
from envs.__main__ import check, list_ids, play_by_hand
from envs.parsing import command_in
from envs.run import settings
from tiny import TOY, make_agent, make_args

EXAMPLES = Path(__file__).parents[1] / "examples"
DOOR, EVAL = f"{EXAMPLES}/locked_door.py:LockedDoor", contract.FIRST_EVAL_SEED


def prompts_seen(env, seeds):
    return {env.reset(seed=seed)[0] for seed in seeds}


@pytest.mark.parametrize(
    ("name", "line"), [("p.txt", "é {}"), ("p.jsonl", '{{"prompt": "é {}"}}'), ("p.JSONL", '"é {}"')]
)
def test_prompts_are_split_whatever_the_file(tmp_path, name, line):
    text = "\ufeff" + "\r\n\r\n".join(line.format(number % 20) for number in range(25))
    (tmp_path / name).write_bytes(text.encode())
    env = envs.Prompts(tmp_path / name, lambda prompt, reply: 0)
    training, evaluation = prompts_seen(env, range(300)), prompts_seen(env, range(EVAL, EVAL + 5))
    assert training | evaluation == {f"é {number}" for number in range(20)} and not training & evaluation


def test_the_reward_function_gets_the_fields_that_it_names(tmp_path):
    (tmp_path / "grade.py").write_text("def exact(prompt, reply, answer):\n    return reply == answer")
    (tmp_path / "a.jsonl").write_text('{"prompt": "1+1", "answer": "2", "id": 1}')
    (tmp_path / "b.jsonl").write_text('{"prompt": "2+2", "answer": "4", "id": 2}')
    files = {"path": str(tmp_path / "a.jsonl"), "eval_path": str(tmp_path / "b.jsonl")}
    pool = Pool("Prompts-v0", files | {"reward": f"{tmp_path}/grade.py:exact"}, 2, seed=0)
    right, wrong = pool.step([{"content": "2"}, {"content": "4"}])
    assert (right.reward, right.success, right.terminated, wrong.reward, wrong.success) == (1, True, True, 0, False)
    assert pool.evaluate(lambda episodes: [{"content": "4"} for _ in episodes], 3)["success_rate"] == 1


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("p.txt", b"\n", "holds no prompts"),
        ("p.txt", b"only one", "no prompt left for training"),
        ("p.txt", "café\nb".encode("cp1252"), "not UTF-8"),
        ("p.jsonl", b'{"prompt": "a"}\n{"text": "b"}', "line 2: there is no text"),
        ("p.txt", b"a\nb", "Cannot import nowhere"),
    ],
)
def test_bad_prompts(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UsageError, match=message):
        envs.make("Prompts-v0", path=str(tmp_path / name), reward="nowhere:grade")


def test_continued_text_has_no_layout_and_its_adapter_never_picks_the_reward_code(model_dir, tmp_path):
    (tmp_path / "p.txt").write_text("go north\nred blue")
    kwargs = json.dumps({"path": str(tmp_path / "p.txt"), "reward": "operator:contains", "continue_text": True})
    agent, pool = make_agent(model_dir("gpt2"), env_id="Prompts-v0", env_kwargs=kwargs)
    messages = pool.episodes[0].messages
    assert agent.prompter.tokenizer.decode(agent.prompter.turn(messages, []).context) == "<s>" + messages[0]["content"]
    ppo.main(make_args(model_dir("gpt2"), env_id="Prompts-v0", env_kwargs=kwargs, run_dir=str(tmp_path / "run")))
    saved = transformers.AutoTokenizer.from_pretrained(tmp_path / "run/adapter")
    assert saved.apply_chat_template(messages, tokenize=False) == "<s>" + messages[0]["content"]
    with pytest.raises(UsageError, match="--env-kwargs"):
        settings.parse(ppo.Args, ["--init-adapter", str(tmp_path / "run/adapter")])


def test_a_described_game_is_the_same_game():
    env, plain = envs.make(f"{EXAMPLES}/cartpole.py:cartpole"), gym.make("CartPole-v1")
    episode, (state, _) = contract.start(env, 4), plain.reset(seed=4)
    while not episode.done:
        assert f"leans {'right' if state[2] > 0 else 'left'}" in episode.messages[-1]["content"]
        episode.add({"content": "Action: Right"}, step := contract.step(env, "Action: Right"))
        state, reward, terminated, _, _ = plain.step(1)
        assert (step.reward, step.terminated) == (reward, terminated)
    assert episode.reward > 0 and not episode.success
    with pytest.raises(UsageError, match="Discrete"):
        envs.Described(plain, str, ["left"])


@pytest.mark.parametrize(
    ("reply", "command"),
    [
        ("Thought: go north?\nAction: Take Coin.\nObservation: x", "take coin"),
        ("**Action:** `take coin`", "take coin"),
        ("Action:\n> take coin from box", "take coin from box"),
        ("", ""),
    ],
)
def test_commands(reply, command):
    assert command_in(reply, ["go north", "take coin"]) == command


@pytest.mark.parametrize(
    ("env_id", "module", "extra"),
    [
        ("ALFWorld-v0", "alfworld.agents.environment.alfred_tw_env", "alfworld"),
        ("GEM-v0", "gem.envs.registration", "gem"),
        ("ScienceWorld-v0", "scienceworld", "scienceworld"),
        ("TextWorldExpress-v0", "textworld_express", "textworld-express"),
    ],
)
def test_a_missing_extra_gives_its_install_command(env_id, module, extra, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(UsageError, match=re.escape(f'pip install "cleanturn[{extra}]"')):
        Pool(env_id, {}, 1, seed=0)
    assert f"\n{extra} = [" in (EXAMPLES.parent / "pyproject.toml").read_text()


def test_list(capsys):
    list_ids()
    assert {"GuessNumber-v0", "ALFWorld-v0", "Taxi-v4", "BabyAI-GoToLocal-v0"} <= set(capsys.readouterr().out.split())


def test_play(monkeypatch, capsys):
    place = envs.make(DOOR).reset(seed=1)[0].split()[-1]
    monkeypatch.setattr(sys, "stdin", io.StringIO(f"dance\n?\nsearch {place}\nOpen door\n"))
    play_by_hand(DOOR)
    shown = capsys.readouterr().out
    assert re.search(f"(?s)not an action.*expert says: search {place[:-1]}.*terminated in success, return 1", shown)


def test_check_measures_the_baselines():
    command = [sys.executable, "-m", "envs", "check", "--env-id", "GuessNumber-v0", "--episodes", "600"]
    shown = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert float(re.search(r"random play: +success (\S+),", shown)[1]) == pytest.approx(1 - (8 / 9) ** 4, abs=0.05)
    assert re.search("(?s)expert: +success 1.00.*steps a second.*9 to 9 listed.*tokens", shown)


@pytest.mark.parametrize(
    ("name", "kwargs", "message"),
    [
        ("Unrepeatable", "{}", "Seeding is broken"),
        ("Broken", '{"fault": "nan"}', "reward is nan"),
        ("Unruly", '{"fault": "raise"}', "the floor gave way"),
    ],
)
def test_check_names_the_fault(name, kwargs, message):
    with pytest.raises(UsageError, match=message):
        check(f"{TOY}:{name}", kwargs)
