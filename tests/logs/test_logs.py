"""Reading logs as people really save them, and recording new ones."""

import json
import math
import re
import subprocess
import sys
import tracemalloc
from collections import Counter
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from envs import UsageError
from envs.__main__ import record
from envs.logs import Log, read_log
from envs.logs.shapes import Shape
from tiny import TOY, read_lines

SAMPLES = Path(__file__).with_name("samples")
GOOD = sorted(path for path in SAMPLES.iterdir() if not path.name.startswith(("bad-", "unflagged")))
REPLIES = ["go north", "open door", "go west", "go south", "wait", "open door"]
HELLO = [{"role": "user", "content": "hi"}, {"role": "assistant", "content": "yes"}]


def write(folder, *records):
    path = folder / "log.jsonl"
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def dialogue(record, **shape):
    return [(message["role"], message["content"]) for message in Shape(**shape).episode(record)["messages"]]


@pytest.mark.parametrize("path", GOOD, ids=lambda path: path.name)
def test_every_shape_holds_the_same_data(path, capsys):
    log = read_log([path])
    assert log.returns() == [1, 0, 0.5]
    assert [reply["content"] for reply in log.replies()] == REPLIES
    assert [reply.get("reward", 0) for reply in log.replies()] == [0, 1, 0, 0, 0, 0.5]
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize("path", [path for path in GOOD if path.is_file()], ids=lambda path: path.name)
@pytest.mark.parametrize(
    "change",
    [
        lambda text: "\ufeff" + text,
        lambda text: text.replace("\n", "\r\n"),
        lambda text: "\n" + text.replace("\n", "\n \n"),
        lambda text: re.sub(r'"(user|assistant|human|gpt)"', lambda role: role[0].upper(), text),
        lambda text: text.replace("é", "\\u00e9").rstrip(),
    ],
)
def test_how_a_file_was_saved_changes_nothing(path, change, tmp_path):
    (tmp_path / path.name).write_bytes(change(path.read_text("utf-8")).encode())
    assert read_log([tmp_path / path.name]).lines == read_log([path]).lines


def test_an_unflagged_preamble_is_noticed_and_can_be_skipped(capsys):
    assert read_log([SAMPLES / "unflagged-preamble.json"]).summary()["turns"] == 9
    assert re.search("Every episode opens with the same exchange.*--skip-turns 1", capsys.readouterr().err)
    skipped = read_log([SAMPLES / "unflagged-preamble.json"], Shape(skip_turns=1))
    assert skipped.lines == read_log([SAMPLES / "loss-flags.json"]).lines and not capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("bad-missing-reward.jsonl", "line 2: the episode has no reward.*--ppo-rounds 0"),
        ("bad-no-agent-turn.jsonl", "line 1: there is no agent turn"),
        ("bad-lfs-pointer.json", "line 1: not valid JSON.*version https://git-lfs"),
        ("absent.json", "No such file"),
    ],
)
def test_bad_samples(name, message):
    with pytest.raises(UsageError, match=f"{name}.*{message}"):
        read_log([SAMPLES / name])


@pytest.mark.parametrize("layout", ["lines", "array", "keyed"])
@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"messages": HELLO, "reward": "good"}, "'reward' is 'good'"),
        ({"messages": HELLO, "reward": math.nan}, "'reward' is nan"),
        ({"messages": HELLO, "reward": [1]}, "'reward' is \\[1\\]"),
        ({"chat": HELLO, "reward": 1}, "'chat'.*--messages-key"),
        ({"messages": [{"role": "narrator", "content": ""}], "reward": 1}, "role 'narrator' is unknown"),
        ({"messages": ["hi"], "reward": 1}, "no 'role'"),
        ({"messages": [{"role": "user", "txt": "hi"}], "reward": 1}, "no 'content'"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}], "reward": 1}, "Only text"),
        ({"messages": [HELLO[1] | {"logprob": 0.5}], "reward": 1}, "at most 0"),
        ({"messages": [HELLO[1] | {"actions": "yes"}], "reward": 1}, "not a list of strings"),
        ({"messages": [HELLO[1] | {"weight": 0}], "reward": 1}, "no agent turn"),
        ({"messages": HELLO, "reward": 1, "format_version": 2}, "Upgrade"),
        (7, "only 7"),
    ],
)
def test_a_bad_record_names_its_file_line_and_cause(tmp_path, layout, record, message):
    good, bad = json.dumps({"messages": HELLO, "reward": 1}), json.dumps(record)
    texts = {"lines": f"{good}\n\n{bad}\n", "array": f"[\n{good},\n{bad}]", "keyed": f'{{"a":\n{good},\n"b": {bad}}}'}
    (tmp_path / "log.json").write_text(texts[layout])
    with pytest.raises(UsageError, match=f"log.json, line 3: .*{message}"):
        read_log([tmp_path])


def test_a_last_line_cut_anywhere_is_skipped_and_any_other_is_an_error(tmp_path, capsys):
    *whole, last = (SAMPLES / "messages.jsonl").read_bytes().splitlines(keepends=True)
    path = tmp_path / "log.jsonl"
    for length in range(1, len(last) - 1):
        path.write_bytes(b"".join(whole) + last[:length])
        assert read_log([path]).returns() == [1, 0]
        assert "line 3: the last line is cut off" in capsys.readouterr().err
    path.write_bytes(whole[0] + last[:40] + b"\n" + whole[1])
    with pytest.raises(UsageError, match="line 2: not valid JSON"):
        read_log([path])


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_another_encoding_is_refused_by_name(tmp_path, encoding):
    (tmp_path / "log.jsonl").write_text((SAMPLES / "messages.jsonl").read_text("utf-8"), encoding)
    with pytest.raises(UsageError, match="UTF-8"):
        read_log([tmp_path])


def test_tool_calls_and_replies_become_alternating_text():
    call = {"id": "1", "type": "function", "function": {"name": "find", "arguments": '{"q": "é"}'}}
    messages = [
        {"role": "system", "content": "Help."},
        {"role": "user", "content": "Find it."},
        {"role": "assistant", "content": None, "tool_calls": [call, call]},
        {"role": "tool", "content": None},
        {"role": "tool", "content": {"found": 1}},
        {"role": "assistant", "content": [{"type": "tool_use", "name": "find", "input": {"q": "é"}}]},
        {"role": "user", "content": [{"type": "tool_result", "content": [{"type": "text", "text": "here"}]}]},
    ]
    text, log = '{"name": "find", "arguments": {"q": "é"}}', Log([Shape().episode({"messages": messages})])
    log.word_calls(lambda *_: None)
    assert dialogue(next(iter(log)))[2:] == [
        ("assistant", f"{text}\n{text}"),
        ("tool", '\n\n{"found": 1}'),
        ("assistant", text),
        ("tool", "here"),
    ]


def test_prompt_and_completion_strings_and_other_keys():
    expected = [("user", "hi"), ("assistant", "yes")]
    assert dialogue({"prompt": "hi", "completion": "yes"}) == dialogue({"prompt": "hi", "response": "yes"}) == expected
    record = {"run": {"chat": HELLO}, "grade": {"passed": True}, "reward": -5}
    assert Shape("run.chat", "grade.passed").episode(record)["reward"] == 1
    assert dialogue(record, messages_key="run.chat") == expected


logged_message = st.fixed_dictionaries(
    {"role": st.sampled_from(["system", "User", "tool", "gpt"]), "content": st.text(max_size=4)},
    optional={"reward": st.integers(-2, 2), "loss": st.booleans()},
)


@given(st.lists(logged_message, max_size=8), st.none() | st.integers(-3, 3))
def test_any_conversation_alternates_keeps_its_text_and_reads_back_unchanged(logged, total):
    logged = [*logged, {"role": "assistant", "content": "end", "reward": 1}]
    episode = Shape().episode({"messages": logged, "reward": total})
    roles = " ".join(message["role"] for message in episode["messages"]) + " "
    assert re.fullmatch("(system )?user assistant ((user|tool) assistant )*", roles)
    text = ["".join(message["content"] for message in messages) for messages in (logged, episode["messages"])]
    assert text[0].replace("\n", "") == text[1].replace("\n", "")
    assert sum(message.get("reward", 0) for message in episode["messages"]) == episode["reward"]
    assert total is None or episode["reward"] == total
    assert Shape().episode(episode) == episode


def test_folders_nest_skip_hidden_files_and_read_each_file_once(tmp_path):
    (tmp_path / "day 2").mkdir()
    first = write(tmp_path, {"messages": HELLO, "reward": 1})
    write(tmp_path / "day 2", {"messages": HELLO, "reward": 2})
    (tmp_path / "._log.jsonl").write_bytes(b"\0\5")
    (tmp_path / "notes.txt").write_text("hello")
    assert sorted(read_log([tmp_path, first]).returns()) == [1, 2]
    assert read_log([tmp_path], min_return=2).returns() == [2]
    with pytest.raises(UsageError, match="no episode that reaches --min-return 3"):
        read_log([tmp_path], min_return=3)


def test_whole_tasks_are_held_out(tmp_path):
    log = read_log([write(tmp_path, *({"messages": HELLO, "reward": 1, "task_id": n % 20} for n in range(100)))])
    assert sorted(Counter(number % 20 for number in log.held_out(0.1, seed=1)).values()) == [5, 5]
    assert log.held_out(0.1, seed=1) != log.held_out(0.1, seed=2)
    assert log.held_out(0, seed=1) == set() and len(log.held_out(1, seed=1)) == 95


@pytest.mark.parametrize("layout", ["lines", "array", "keyed"])
def test_memory_stays_within_five_times_the_file(tmp_path, layout):
    records = [{"messages": [HELLO[0] | {"content": f"{n} 🙂"}, HELLO[1]], "reward": n} for n in range(3000)]
    whole = {"lines": records, "array": [records], "keyed": [dict(enumerate(records))]}[layout]
    path = tmp_path / "log.json"
    path.write_text("\n".join(json.dumps(part, ensure_ascii=False) for part in whole), "utf-8")
    tracemalloc.start()
    log = read_log([path])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(log) == 3000 and peak < 5 * path.stat().st_size


@pytest.mark.parametrize(("policy", "epsilon", "on_five"), [("random", 0, 1 / 9), ("expert", 0.3, 0.7 + 0.3 / 9)])
def test_recorded_probabilities_are_the_true_ones(tmp_path, policy, epsilon, on_five):
    record("GuessNumber-v0", tmp_path / "log.jsonl", policy=policy, epsilon=epsilon, episodes=2000)
    firsts = [episode["messages"][2] for episode in read_lines(tmp_path / "log.jsonl")]
    counts = Counter(reply["content"] for reply in firsts)
    for guess, logprob in {reply["content"]: reply["logprob"] for reply in firsts}.items():
        assert math.exp(logprob) == pytest.approx(on_five if guess == "5" else (1 - on_five) / 8)
        assert counts[guess] / 2000 == pytest.approx(math.exp(logprob), abs=0.03)


def test_record_command(tmp_path):
    def run(out, *flags):
        command = [sys.executable, "-m", "envs", "record", "--episodes", "5", "--out", tmp_path / out, *flags]
        return subprocess.run(command, capture_output=True, text=True)

    flags = ["--env-id", "BabyAI-GoToLocal-v0", "--policy", "expert", "--epsilon", "0.1", "--seed", "3"]
    assert "success 1.00" in run("a", *flags).stdout and run("b", *flags).returncode == 0
    assert (tmp_path / "a").read_text() == (tmp_path / "b").read_text()
    assert read_log([tmp_path / "a"]).history_turns() == 0
    assert "already exists" in run("a", *flags).stderr
    assert "has no expert" in run("c", "--env-id", f"{TOY}:Scripted", "--policy", "expert").stderr
