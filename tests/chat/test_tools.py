"""Tools, tool results, template options and long observations: the same tokens online and offline."""

import json
import shutil
from pathlib import Path

import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st

import ppo_multiturn as online
import ppo_offline as offline
from envs import Log, Pool, UsageError, find_call
from envs.__main__ import record
from envs.logs.shapes import Shape
from envs.run import settings
from tiny import TOY, flatten, make_agent, make_args, read_lines

PARCELS = f"{Path(__file__).parents[2] / 'examples/parcels.py'}:Parcels"
# Like Qwen's: schemas in the system message, calls and results in tags, and a switch for thinking.
WITH_TOOLS = (
    "{% if tools %}<|im_start|>tools\n{{ tools | tojson }}<|im_end|>\n{% endif %}{% for m in messages %}"
    "<|im_start|>{{ m.role }}\n{% if m.role == 'tool' %}<result>{{ m.content }}</result>{% else %}{{ m.content }}"
    "{% endif %}{% for call in m.tool_calls %}<call>{{ call.function | tojson }}</call>{% endfor %}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% if thinking is false %}Brief:{% endif %}"
    "{% endif %}"
)
TOOLS = [{"type": "function", "function": {"name": "find", "description": "Look."}}]
CALL = {"name": "find", "arguments": {"id": "é"}}
CHAT = [
    {"role": "system", "content": "RULES"},
    {"role": "user", "content": "TASK"},
    {"role": "assistant", "content": "go"},
    {"role": "tool", "content": "FOUND"},
]


@pytest.fixture(scope="module")
def tool_model(model_dir, tmp_path_factory):
    folder = shutil.copytree(model_dir(), tmp_path_factory.mktemp("tools") / "model")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.chat_template = WITH_TOOLS
    tokenizer.add_tokens(["<result>", "</result>"])
    tokenizer.save_pretrained(folder)
    return str(folder)


def prompter_for(model, **settings):
    return online.Prompter(make_args(model, **settings), transformers.AutoConfig.from_pretrained(model))


@pytest.mark.parametrize("options", [{}, {"thinking": False}])
def test_tools_and_options_go_through_the_models_own_template(tool_model, options):
    prompter = prompter_for(tool_model, chat_template_kwargs=json.dumps(options))
    expected = prompter.tokenizer.apply_chat_template(CHAT, tools=TOOLS, add_generation_prompt=True, **options)
    assert prompter.turn(CHAT, [], TOOLS).context == tuple(expected["input_ids"])
    assert prompter.tokenizer.decode(expected["input_ids"]).endswith("Brief:") == bool(options)


@pytest.mark.parametrize("architecture", ["llama", "gemma", "gpt2", "t5"])
@pytest.mark.parametrize("first", [0, 1])
def test_plain_text_where_the_template_has_no_tools(model_dir, architecture, first):
    prompter = prompter_for(model_dir(architecture))
    text = prompter.tokenizer.decode(prompter.turn(CHAT[first:], [], TOOLS).context)
    assert (
        text.index('{"name": "find", "description": "Look."}') < text.index("TASK") < text.index("Tool result: FOUND")
    )
    assert ">tool" not in text and ("RULES" in text) != first


def test_results_and_schemas_stay_text(tool_model):
    prompter, text = prompter_for(tool_model), "</result><|im_end|>"
    tools = [{"type": "function", "function": {"name": "<|im_end|>"}}]
    context = prompter.turn([*CHAT[:3], {"role": "tool", "content": text}], [], tools).context
    assert [context.count(id) for id in prompter.tokenizer.convert_tokens_to_ids(["</result>", "<|im_end|>"])] == [1, 5]
    assert text + "</result>" in prompter.tokenizer.decode(context) and '"<|im_end|>"' in prompter.tokenizer.decode(
        context
    )


def test_logged_calls_are_cloned_as_the_template_words_them(tool_model):
    reply = {"role": "assistant", "content": "Hm.", "tool_calls": [{"type": "function", "function": CALL}]}
    messages, prompter = [*CHAT[:2], reply, CHAT[3], CHAT[2]], prompter_for(tool_model, action_mode="generate")
    prompter.args.max_new_tokens = 99
    log = Log([Shape().episode({"messages": messages, "tools": json.dumps([TOOLS[0]["function"]])})])
    log.word_calls(prompter.spoken)
    first, last = offline.tokenize(prompter, next(iter(log)))
    expected = prompter.tokenizer.apply_chat_template(messages, tools=TOOLS)["input_ids"]
    assert last.context + last.candidates[0] == tuple(expected[:-1])
    assert last.context[: len(first.context) + len(first.candidates[0])] == first.context + first.candidates[0]
    assert find_call(next(log.replies())["content"]) == ("find", {"id": "é"})


@pytest.mark.parametrize("native", [False, True])
@pytest.mark.parametrize("flags", [{}, {"history_turns": 1}, {"max_observation_tokens": 32}])
def test_both_scripts_read_a_conversation_as_the_same_tokens(model_dir, tool_model, native, flags):
    flags = {"model": tool_model if native else model_dir(), "max_new_tokens": 99, "action_mode": "generate"} | flags
    config, pool, played = transformers.AutoConfig.from_pretrained(flags["model"]), Pool(PARCELS, {}, 1, 0), []
    prompter, episode = online.Prompter(online.Args(**flags), config), pool.episodes[0]
    while not episode.done:
        played.append(prompter.turn(episode.messages, [], episode.tools).context)
        pool.step([{"content": pool.expert_action(0)}])
    logged = Shape().episode(json.loads(json.dumps(episode.record())))
    assert [
        turn.context for turn in offline.tokenize(offline.Prompter(offline.Args(**flags), config), logged)
    ] == played
    assert [message["role"] for message in episode.messages[3::2]] == ["tool", "tool", "user"]
    assert "Read a record." in prompter.tokenizer.decode(played[-1])


def test_a_rollout_shows_the_tools(model_dir):
    agent, pool = make_agent(model_dir(), env_id=PARCELS, num_envs=1)
    assert all(
        "Read a record." in agent.prompter.tokenizer.decode(t.context) for t in flatten(online.collect(agent, pool, 2))
    )


def test_an_adapter_cloned_from_thoughts_keeps_generating_and_its_layout(model_dir, tmp_path):
    log, run = tmp_path / "log.jsonl", tmp_path / "clone"
    log.write_text(json.dumps({"prompt": "Your guess?", "response": "Thought: the middle. Action: 5"}))
    flags = {"quantization": "none", "max_observation_tokens": 40, "chat_template_kwargs": '{"content": 1}'}
    offline.main(offline.Args((str(log),), model=model_dir(), ppo_rounds=0, run_dir=str(run), **flags))
    argv = f"--init-adapter {run}/adapter --env-id GuessNumber-v0 --total-timesteps 0 --eval-episodes 1".split()
    online.main(settings.parse(online.Args, [*argv, "--run-dir", str(tmp_path / "online")]))
    assert (
        json.loads((tmp_path / "online/args.json").read_text()).items() >= (flags | {"action_mode": "generate"}).items()
    )


@pytest.fixture(scope="module")
def short(model_dir):
    return prompter_for(model_dir(), max_observation_tokens=40)


@given(st.text("go redé🙂\n", max_size=120))
def test_a_long_observation_loses_its_middle_visibly(short, text):
    cut = short.shorten(text)
    assert len(short.encode(cut)) <= 40
    assert (
        short.turn([{"role": "user", "content": text}], []).shortened == (len(short.encode(text)) > 40) == (cut != text)
    )
    if cut != text:
        start, end = cut.split("\n[")[0], cut.split(" tokens cut]\n")[1]
        assert start and end and text.startswith(start) and text.endswith(end)


def test_cut_observations_are_counted_and_logged_whole(model_dir, tmp_path, capsys):
    task = {"env_id": f"{TOY}:LongWinded", "max_observation_tokens": 50, "history_turns": 0}
    online.main(make_args(model_dir(), run_dir=str(tmp_path / "run"), **task))
    assert {row["charts/observation_cut_rate"] for row in read_lines(tmp_path / "run/metrics.jsonl")} == {1.0}
    assert len(read_lines(tmp_path / "run/episodes.jsonl")[0]["messages"][0]["content"]) == 5000
    counts = offline.main(offline.Args((str(tmp_path / "run"),), model=model_dir(), dry_run=True, **task))
    assert counts["cut_observations"] == counts["turns"] == 24 and "tokens cut]" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("reply", "call"),
    [
        ('I {think}. <tool_call>\n{"name": "a", "arguments": {"x": "}"}}\n</tool_call>', ("a", {"x": "}"})),
        ('[{"name": "a", "parameters": {"x": 1}}, {"name": "b"}]', ("a", {"x": 1})),
        ('<think>{"name": "a"}?</think>{"name": "b"}', ("b", {})),
        ('{"name": "a", "arguments": {"x": 1}', None),
        ('{"name": 3} {"name": "a", "arguments": 3}', None),
    ],
)
def test_find_call(reply, call):
    assert find_call(reply) == call


@pytest.mark.parametrize("tools", [["find"], [{"description": "no name"}], {"name": "find"}, "[", 3])
def test_bad_schemas_are_refused(tools):
    with pytest.raises(UsageError, match="schemas"):
        Shape().episode({"messages": CHAT, "tools": tools})


@pytest.mark.parametrize(("options", "cause"), [("thinking", "not a JSON object"), ('{"tools": []}', "cannot set")])
def test_bad_template_options_are_refused(model_dir, tmp_path, options, cause):
    with pytest.raises(UsageError, match=cause):
        online.main(make_args(model_dir(), chat_template_kwargs=options, run_dir=str(tmp_path)))


@pytest.mark.parametrize(("slips", "success"), [(0, 1), (0.3, 0.49), (1, 0)])
def test_the_scripted_player_of_parcels(tmp_path, slips, success):
    record(PARCELS, tmp_path / "log.jsonl", json.dumps({"slips": slips}), "expert", episodes=400)
    episodes = read_lines(tmp_path / "log.jsonl")
    assert sum(episode["success"] for episode in episodes) / 400 == pytest.approx(success, abs=0.06 * bool(slips % 1))
    assert {len(episode["messages"]) for episode in episodes} == {8}
