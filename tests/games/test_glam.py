"""GLAM's wording, its mix of missions and its tests of generalisation."""

import re
from collections import Counter

import pytest

import envs

HELD_OUT = {"yellow box", "red key", "green ball", "red door", "grey door"}
THING = r"(?:the|a) (\w+ \w+)"
FORMS = {  # each with its step limit
    f"go to {THING}": 64,
    f"pick up {THING}": 64,
    f"put {THING} next to {THING}": 128,
    f"pick up {THING}, then go to {THING}|go to {THING} after you pick up {THING}": 128,
    f"open {THING}": 128,
    f"pick up {THING}(?:, then| after you) pick up {THING}": 128,
}


@pytest.mark.parametrize(
    ("missions", "kinds"), [("train", range(5)), ("unseen-objects", range(5)), ("unseen-composition", [5])]
)
def test_the_mix_is_even_and_keeps_its_objects_apart(missions, kinds):
    env, counts = envs.make("BabyAI-Mixed-v0", missions=missions), Counter()
    for seed in range(200):
        env.reset(seed=seed)
        ((kind, form),) = [(n, form) for n, form in enumerate(FORMS) if re.fullmatch(form, env.inner.mission)]
        counts[kind] += 1
        named = set(re.fullmatch(form, env.inner.mission).groups()) - {None}
        assert named <= HELD_OUT if missions == "unseen-objects" else not named & HELD_OUT
        assert env.max_steps == FORMS[form]
    assert counts.keys() == set(kinds) and min(counts.values()) > 25


@pytest.mark.parametrize(
    "kwargs",
    [
        {"wording": "sentences"},
        {"missions": "unseen-objects", "action_synonyms": True},
        {"missions": "unseen-composition"},
    ],
)
def test_the_expert_wins_under_any_names(kwargs):
    env, wins = envs.make("BabyAI-Mixed-v0", **kwargs), 0
    for seed in range(20):
        actions, done = env.reset(seed=seed)[1]["actions"], False
        while not done:
            assert env.expert_action() in actions
            _, _, terminated, truncated, info = env.step(env.expert_action())
            done = terminated or truncated
        wins += info["success"]
    assert wins >= 19


@pytest.mark.parametrize("seed", range(10))
def test_sentences_hold_the_same_facts_and_invented_words_only_rename(seed):
    terse, sentences, invented = (
        envs.make("BabyAI-Mixed-v0", **kwargs).reset(seed=seed)[0]
        for kwargs in ({}, {"wording": "sentences"}, {"wording": "sentences", "invented_words": True})
    )
    things, mission = re.fullmatch(r"You see (.*)\. Which way to (.*)\?", terse).groups()
    assert sentences.startswith(f"Your goal is to {mission}. ")
    sights = re.findall(r"You see an? (.*?)\.", sentences)
    assert ", ".join(re.sub(r"(?:and )?(\d) steps? (\w+)", r"\2 \1", sight) for sight in sights) == things
    pairs = set(zip(re.findall(r"\w+", sentences), re.findall(r"\w+", invented), strict=True))
    assert len(pairs) == len(dict(pairs)) == len(set(dict(pairs).values()))
    assert not re.search(r"\b(key|ball|box|red|green|blue|purple|yellow|grey)\b", invented)


@pytest.mark.parametrize("kwargs", [{"wording": "prose"}, {"missions": "test"}])
def test_an_unknown_choice_is_refused(kwargs):
    with pytest.raises(envs.UsageError, match=r"must be.*--env-kwargs"):
        envs.make("BabyAI-Mixed-v0", **kwargs)
