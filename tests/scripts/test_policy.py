"""The sampled policy is the trained policy, and both are what a plain forward pass gives."""

import json
import shutil
from collections import Counter

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import ppo_multiturn as ppo
from tiny import ARCHITECTURES, TOY, UNSHARED, flatten, gradient, make_agent, plain_forward, plain_policy

SCRIPTED = f"{TOY}:Scripted"
MODES = ["score", "generate"]
token_lists = st.lists(st.integers(5, 7), min_size=1, max_size=9).map(tuple)


def close(actual, expected, tolerance=1e-4):
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_rollout_packed_and_plain_passes_agree(model_dir, architecture, mode):
    agent, pool = make_agent(model_dir(architecture), action_mode=mode, num_envs=3, max_new_tokens=8)
    assert agent.shares == (architecture not in UNSHARED)
    turns = flatten(ppo.collect(agent, pool, 3))
    if mode == "score":  # add actions of several tokens, some nested
        turns.append(agent.prompter.turn(pool.episodes[0].messages, ["go", "go north", "go nowhere", "red"]))

    logprobs, entropies, values = agent(turns)
    weights = [torch.randn_like(own) for own in logprobs]
    (sum((w * own).sum() for w, own in zip(weights, logprobs, strict=True)) + values.sum()).backward(retain_graph=True)
    torch.cat(entropies).sum().backward()
    packed_gradient = gradient(agent)

    for index, turn in enumerate(turns):
        expected, entropy, value = plain_policy(agent, turn)
        close((logprobs[index], entropies[index], values[index]), (expected, entropy, value))
        if len(turn.logprobs):
            assert (turn.logprobs - expected[turn.taken]).abs().max() < 1e-4
            assert turn.value == pytest.approx(value.item(), abs=1e-4)
        ((weights[index] * expected).sum() + value + entropy.sum()).backward()
    plain_gradient = gradient(agent)
    assert (packed_gradient - plain_gradient).norm() < 1e-4 * plain_gradient.norm()


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("architecture", ["llama", "gpt2", "t5"])
@pytest.mark.parametrize("quantization", ["none", "nf4", "int8"])
def test_first_log_ratio_is_zero_under_other_batching(model_dir, architecture, mode, quantization):
    agent, pool = make_agent(model_dir(architecture), action_mode=mode, env_id=SCRIPTED, quantization=quantization)
    turns = flatten(ppo.collect(agent, pool, 4))
    agent.args.micro_batch_tokens = 70
    assert len(list(agent.packs(turns))) > 1
    assert ppo.backward(agent, turns[::-1], 0.0)["log_ratio"] < 1e-4


@pytest.fixture(scope="module")
def gemma(model_dir):
    return make_agent(model_dir("gemma"), action_mode="score")[0]


@given(
    st.lists(st.tuples(token_lists, st.lists(token_lists, min_size=1, max_size=3).map(tuple)), min_size=1, max_size=4)
)
def test_any_forest_equals_plain_passes_at_once_or_from_the_cache(gemma, forest):
    turns = [ppo.Turn(context, candidates) for context, candidates in forest]
    with torch.no_grad():
        logprobs, _, values = gemma(turns)
        tree, gemma.args.micro_batch_tokens = ppo.PrefixTree(), 5  # small enough to overflow now and then
        for turn, own, value in zip(turns, logprobs, values, strict=True):
            expected = plain_policy(gemma, turn)
            close((own, value), (expected[0], expected[2]))
            (own,), _, (value,) = gemma([turn], tree)
            close((own, value), (expected[0], expected[2]))


@given(st.lists(token_lists, min_size=1, max_size=8))
def test_tree_has_one_node_for_each_distinct_prefix(sequences):
    tree = ppo.PrefixTree()
    paths = [tree.add(sequence) for sequence in sequences]
    node_of = {s[: n + 1]: path[n] for s, path in zip(sequences, paths, strict=True) for n in range(len(s))}
    assert sorted(node_of.values()) == list(range(len(tree.nodes)))
    assert paths == [[node_of[s[: n + 1]] for n in range(len(s))] for s in sequences]


@given(st.lists(st.tuples(token_lists, st.lists(token_lists, max_size=3).map(tuple)), max_size=12), st.integers(1, 40))
def test_packs_hold_every_turn_once_within_the_budget(gemma, forest, budget):
    turns = [ppo.Turn(context, candidates) for context, candidates in forest]
    gemma.args.micro_batch_tokens = budget
    packs = list(gemma.packs(turns))
    assert Counter(flatten(packs)) == Counter(turns)

    def size(pack):
        sequences = [t.context + a[:-1] for t in pack for a in t.candidates or [()]]
        return len({s[: n + 1] for s in sequences for n in range(len(s))})

    for pack in packs:  # only a turn that is too large by itself may stretch its pack, by a quarter
        assert size(pack) <= max(budget, *(1.25 * (len(t.context) + sum(map(len, t.candidates))) for t in pack))


def test_an_episode_costs_its_longest_context_once(model_dir):
    agent, pool = make_agent(model_dir(), num_envs=1, env_id=SCRIPTED, env_kwargs='{"actions": ["red", "blue"]}')
    agent.tokens_computed = 0
    turns = flatten(ppo.collect(agent, pool, 3))
    assert agent.tokens_computed == len(turns[-1].context)
    agent(turns)
    assert agent.tokens_computed == 2 * len(turns[-1].context)


def test_equal_contexts_are_answered_once(model_dir):
    agent, pool = make_agent(model_dir())
    tree, before = ppo.PrefixTree(), agent.tokens_computed
    agent.act(pool.episodes, tree)
    turn, _ = agent.act(pool.episodes, tree)[0]
    assert agent.tokens_computed - before == len(turn.context)


@pytest.mark.parametrize("mode", MODES)
def test_chunked_logits_and_checkpointing_change_nothing(model_dir, monkeypatch, mode):
    results = []
    for frugal in False, True:
        agent, pool = make_agent(model_dir("gemma"), action_mode=mode, env_id=SCRIPTED, activation_checkpointing=frugal)
        monkeypatch.setattr(ppo, "LOGITS_PER_CHUNK", 2 * agent.config.vocab_size if frugal else 2**24)
        turns, kept = flatten(ppo.collect(agent, pool, 2)), []
        with torch.autograd.graph.saved_tensors_hooks(lambda t, kept=kept: kept.append(t.numel()) or t, lambda t: t):
            logprobs, entropies, values = agent(turns)
        torch.cat([*logprobs, *entropies, values]).square().sum().backward()
        results.append((gradient(agent), sum(kept)))
    assert (results[0][0] - results[1][0]).norm() < 1e-5 * results[0][0].norm()
    assert results[1][1] < results[0][1] / 4


def test_length_normalisation(model_dir):
    agent, pool = make_agent(model_dir(), length_normalize=True)
    turn = agent.prompter.turn(pool.episodes[0].messages, ["red", "a much longer action"])
    close(agent([turn])[0][0], plain_policy(agent, turn)[0])


@pytest.mark.parametrize("mode", MODES)
def test_sample_frequencies_match_recorded_probabilities(model_dir, mode):
    agent, pool = make_agent(model_dir(), action_mode=mode, max_new_tokens=1, micro_batch_tokens=8192)
    count = 3000
    turns = [turn for turn, _ in agent.act(pool.episodes[:1] * count, ppo.PrefixTree())]
    if mode == "score":
        drawn, expected = [turn.taken.start for turn in turns], plain_policy(agent, turns[0])[0]
    else:
        drawn, expected = [turn.candidates[0][0] for turn in turns], plain_forward(agent, turns[0].context, (0,))[0][0]
    close(torch.cat([turn.logprobs for turn in turns]), expected[drawn])
    observed, expected = torch.tensor(drawn).bincount(minlength=len(expected)), count * expected.exp()
    chi_square, freedom = ((observed - expected) ** 2 / expected).sum(), len(expected) - 1
    assert chi_square < freedom + 4 * (2 * freedom) ** 0.5


def test_greedy_generation_equals_transformers(model_dir):
    agent, pool = make_agent(model_dir("gpt2"), action_mode="generate", env_id=SCRIPTED, max_new_tokens=6)
    for turn, _ in agent.act(pool.episodes, ppo.PrefixTree(), greedy=True):
        expected = agent.model.generate(input_ids=torch.tensor([turn.context]), max_new_tokens=6, do_sample=False)
        assert turn.candidates[0] == tuple(expected[0, len(turn.context) :].tolist())


def test_generation_config_changes_no_rollout(model_dir, tmp_path):
    edited = shutil.copytree(model_dir(), tmp_path / "model")
    settings = {"do_sample": True, "top_k": 1, "repetition_penalty": 5.0, "temperature": 0.1}
    (edited / "generation_config.json").write_text(json.dumps(settings))
    rollouts = [ppo.collect(*make_agent(str(folder), action_mode="generate"), 2) for folder in (model_dir(), edited)]
    assert [turn.candidates for turn in flatten(rollouts[0])] == [turn.candidates for turn in flatten(rollouts[1])]


@pytest.mark.parametrize("architecture", ["llama", "gemma", "gpt2", "t5", "lfm2"])
def test_replies_end_at_stop_strings_and_the_other_rows_go_on(model_dir, architecture):
    stops = tuple("abcdefghijklmnop")
    agent, pool = make_agent(
        model_dir(architecture), action_mode="generate", env_id=SCRIPTED, stop=stops, max_new_tokens=12, num_envs=12
    )
    if architecture == "t5":  # random T5 weights only repeat one token
        agent.model.get_output_embeddings().weight = torch.nn.Parameter(torch.randn(agent.config.vocab_size, 64))
    answers = agent.act(pool.episodes, ppo.PrefixTree())
    assert len({len(turn.logprobs) for turn, _ in answers}) > 2
    for turn, reply in answers:
        assert not set(stops) & set(reply["content"])
        assert not set(stops) & set(agent.prompter.tokenizer.decode(turn.candidates[0][:-1], skip_special_tokens=True))
        close(turn.logprobs, plain_policy(agent, turn)[0])


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA card")
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("quantization", ["none", "nf4", "int8"])
@pytest.mark.parametrize("architecture", ["llama", "t5"])
def test_cuda_rollout_and_update_agree(model_dir, architecture, quantization, mode):
    agent, pool = make_agent(model_dir(architecture), action_mode=mode, quantization=quantization, device="cuda")
    assert ppo.backward(agent, flatten(ppo.collect(agent, pool, 3)), 0.1)["log_ratio"] < 0.25  # bfloat16
    assert all(weight.grad.isfinite().all() for weight in agent.adapter.values())


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("quantization", ["none", "nf4"])
@pytest.mark.parametrize("architecture", ["llama", "t5"])
def test_bfloat16_stays_near_float32(model_dir, architecture, quantization, mode):
    settings = {"action_mode": mode, "quantization": quantization}
    agent, pool = make_agent(model_dir(architecture), dtype="bfloat16", **settings)
    exact, turns = make_agent(model_dir(architecture), **settings)[0], flatten(ppo.collect(agent, pool, 2))
    for turn in turns:
        turn.advantage = 1.0
    assert ppo.backward(agent, turns, 0.1)["log_ratio"] < 0.1
    assert 1e-4 < ppo.backward(exact, turns, 0.1)["log_ratio"] < 0.25
    assert torch.cosine_similarity(gradient(agent), gradient(exact), dim=0) > 0.95


@pytest.mark.parametrize(("architecture", "quantization"), [("llama", "none"), ("llama", "nf4"), ("gpt2", "none")])
def test_the_lora_layer_is_pefts(model_dir, architecture, quantization):
    agent, pool = make_agent(model_dir(architecture), quantization=quantization)
    turns, results = flatten(ppo.collect(agent, pool, 2)), []
    for _ in "ours", "peft's":
        logprobs = torch.cat(agent(turns)[0])
        (logprobs.square().sum() + agent(turns)[2].sum()).backward()
        results.append((logprobs, gradient(agent)))
        replaced = [vars(module).pop("forward", None) for module in agent.modules() if hasattr(module, "lora_A")]
        assert all(replaced) == (len(results) == 1)
    close(*results, tolerance=1e-3)


def test_a_merged_adapter_counts_once(model_dir):
    agent, pool = make_agent(model_dir())
    turns = flatten(ppo.collect(agent, pool, 1))
    apart = agent(turns)[0]
    with agent.model.disable_adapter():
        base = agent(turns)[0]
    agent.model.merge_adapter()
    close(agent(turns)[0], apart)
    with agent.model.disable_adapter():
        close(agent(turns)[0], base)


@pytest.mark.parametrize("mode", MODES)
def test_an_episode_longer_than_a_pack_still_runs_once(model_dir, mode):
    agent, _ = make_agent(model_dir(), action_mode=mode, micro_batch_tokens=50)
    turns = [ppo.Turn(tuple(range(5, 25 + 20 * n)), (tuple(range(25 + 20 * n, 33 + 20 * n)),)) for n in range(12)]
    assert [len(pack) for pack in agent.packs(turns)] == [12]
