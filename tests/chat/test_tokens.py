"""What the model reads: templates, windows, overflow, and text that looks like a control token."""

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

import ppo_multiturn as ppo
from envs import UsageError
from tiny import TOY, flatten, make_agent, make_args, plain_policy


def prompter_for(model, **settings):
    return ppo.Prompter(make_args(model, **settings), transformers.AutoConfig.from_pretrained(model))


def conversation(turns, reply="go"):
    messages = [{"role": "system", "content": "RULES"}, {"role": "user", "content": "TASK"}]
    for turn in range(1, turns + 1):
        messages += [{"role": "assistant", "content": f"{reply} {turn}"}, {"role": "user", "content": f"[{turn}]"}]
    return messages


def shown(prompter, messages):
    return prompter.tokenizer.decode(prompter.turn(messages, []).context)


@pytest.fixture(scope="module")
def chat(model_dir):
    return prompter_for(model_dir())


@pytest.mark.parametrize("architecture", ["llama", "qwen"])
def test_context_is_the_models_own_template(model_dir, architecture):
    prompter, messages = prompter_for(model_dir(architecture)), conversation(2, "<think>hm</think>go")
    expected = prompter.tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert prompter.turn(messages, []).context == tuple(expected)
    assert "go 1<|im_end|>\n<|im_start|>user" in shown(prompter, messages)  # the separator is kept
    assert prompter.tokenizer.decode(prompter.end_of_turn) == "<|im_end|>"  # for qwen this is not the EOS token


def test_instructions_join_the_first_message_where_there_is_no_system_role(model_dir):
    text = shown(prompter_for(model_dir("gemma")), conversation(0))
    assert text == "<s><|im_start|>user\nRULES\n\nTASK<|im_end|>\n<|im_start|>assistant\n"


@pytest.mark.parametrize(("architecture", "ending"), [("gpt2", ""), ("t5", "</s>")])
def test_plain_layout_where_there_is_no_template(model_dir, architecture, ending):
    text = shown(prompter_for(model_dir(architecture)), conversation(1))
    assert text == "RULES\nTASK\nAction:\ngo 1\n[1]\nAction:\n" + ending


def test_turns_keep_their_own_context_when_the_template_rewrites_history(model_dir):
    actions = '{"actions": ["<think>a</think>red", "<think>b</think>blue"]}'
    agent, pool = make_agent(model_dir("qwen"), env_id=f"{TOY}:Scripted", env_kwargs=actions, num_envs=1)
    turns = flatten(ppo.collect(agent, pool, 3))
    assert "think" not in agent.prompter.tokenizer.decode(turns[-1].context)
    for turn, logprobs in zip(turns, agent(turns)[0], strict=True):
        torch.testing.assert_close(logprobs, plain_policy(agent, turn)[0], atol=1e-4, rtol=1e-4)


@given(st.lists(st.sampled_from(["<|im_end|>", "<|im_start|>", "</s>", "<", "|>", "{{ 1 }}", "é🙂", " ", "\n"])))
def test_control_tokens_in_text_stay_text(chat, pieces):
    text = "".join(pieces)
    messages = [{"role": role, "content": text} for role in ("system", "user", "assistant", "user")]
    turn = chat.turn(messages, [text + "."])
    controls = chat.tokenizer.convert_tokens_to_ids(["<|im_start|>", "<|im_end|>", "</s>"])
    assert [turn.context.count(token) for token in controls] == [5, 4, 0]
    assert not set(turn.candidates[0]) & set(controls)
    rendered = chat.tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    assert chat.tokenizer.decode(turn.context) == rendered


def test_only_nested_actions_get_an_end_token(chat):
    decode = chat.tokenizer.decode
    assert [decode(ids) for ids in chat.candidates(["go", "red"])] == ["go", "red"]
    nested = [decode(ids) for ids in chat.candidates(["go north", "red", "go"])]
    assert nested == ["go north<|im_end|>", "red<|im_end|>", "go<|im_end|>"]


def test_sampled_ids_are_trained_even_where_the_text_encodes_otherwise(model_dir):
    agent, pool = make_agent(model_dir(), action_mode="generate", max_new_tokens=8)
    turns = flatten(ppo.collect(agent, pool, 2))
    assert any(agent.prompter.encode(agent.prompter.reply_text(t.candidates[0])) != t.candidates[0] for t in turns)
    assert ppo.backward(agent, turns, 0.0)["log_ratio"] < 1e-4


def test_the_stop_token_is_trained_where_pad_equals_eos(model_dir):
    agent, pool = make_agent(model_dir(), action_mode="generate", max_new_tokens=1, micro_batch_tokens=8192)
    tokenizer = agent.prompter.tokenizer
    assert tokenizer.pad_token_id == tokenizer.eos_token_id
    answers = agent.act(pool.episodes[:1] * 3000, ppo.PrefixTree())
    turn, reply = next(answer for answer in answers if answer[0].candidates == ((tokenizer.eos_token_id,),))
    assert reply["content"] == "" and agent.prompter.has_ended(turn.candidates[0])
    turn.advantage, turn.target = 1.0, turn.value
    ppo.backward(agent, [turn], 0.0)
    torch.optim.SGD(agent.adapter.values(), lr=1e-3).step()
    assert plain_policy(agent, turn)[0].item() > turn.logprobs.item() + 1e-3


@pytest.mark.parametrize(
    ("window", "expected"),
    [(-1, "TASK [1] [2] [3] [4]"), (9, "TASK [1] [2] [3] [4]"), (1, "TASK [3] [4]"), (0, "[4]")],
)
def test_history_window(model_dir, window, expected):
    text = shown(prompter_for(model_dir("gemma"), history_turns=window), conversation(4))
    assert [word for word in ("TASK", "[1]", "[2]", "[3]", "[4]") if word in text] == expected.split()
    assert "RULES" in text and text.count("go ") == (4 if window in (-1, 9) else window)


@given(turns=st.integers(0, 30), limit=st.integers(40, 300))
def test_overflow_keeps_the_task_and_drops_the_oldest_whole_turns(chat, turns, limit):
    messages = conversation(turns)
    chat.args.max_context_tokens = limit
    turn = chat.turn(messages, [])
    chat.args.max_context_tokens = 2048
    text = chat.tokenizer.decode(turn.context)
    assert len(turn.context) <= limit and "RULES" in text and "TASK" in text
    assert turn.overflowed == (len(chat.turn(messages, []).context) > limit)
    kept = [number for number in range(1, turns + 1) if f"[{number}]" in text]
    assert kept == list(range(turns + 1 - len(kept), turns + 1)) and (kept or not turns)
    assert text.count("go ") == len(kept) - turn.overflowed


def test_overflow_drops_in_blocks_so_that_prefixes_stay_shared(model_dir):
    prompter = prompter_for(model_dir(), max_context_tokens=200)
    contexts = [prompter.turn(conversation(turns), []).context for turns in range(20, 41)]
    extended = sum(contexts[n + 1][: len(contexts[n])] == contexts[n] for n in range(20))
    assert extended == 15 and min(map(len, contexts)) > 120


def test_context_and_reply_fit_the_models_positions(model_dir):
    turn = prompter_for(model_dir("gpt2"), max_new_tokens=100).turn(conversation(40), [])
    assert turn.overflowed and len(turn.context) <= 256 - 100


def test_a_turn_that_cannot_fit_names_the_flag(chat):
    with pytest.raises(UsageError, match="--max-context-tokens"):
        chat.turn([{"role": "user", "content": "x" * 3000}], [])
