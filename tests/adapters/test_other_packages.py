"""The adapters against the real packages: pytest -m games. They need the `games` extra, Java and ALFWORLD_DATA."""

import json
import os
import re
from contextlib import closing
from pathlib import Path

import pytest

import envs
import ppo_multiturn as ppo
from envs import contract
from tiny import make_args, read_lines

pytestmark = pytest.mark.games
EVAL = contract.FIRST_EVAL_SEED
SETTINGS = {
    "TextWorldExpress-v0": {"game": "twc", "params": "numLocations=1,numItemsToPutAway=2"},
    "ScienceWorld-v0": {"task": "find-living-thing"},
    "ALFWorld-v0": {"train_split": "valid_unseen"},
    "GEM-v0": {},
}


def settings_of(env_id):
    if env_id == "ALFWorld-v0" and not Path(os.getenv("ALFWORLD_DATA", ""), "json_2.1.1/valid_unseen").is_dir():
        pytest.skip("ALFWORLD_DATA holds no games")
    return SETTINGS[env_id]


@pytest.fixture(scope="module", params=[env_id for env_id in SETTINGS if env_id != "GEM-v0"])
def game(request):
    with closing(envs.make(request.param, **settings_of(request.param))) as env:
        yield env


def say(env, episode, reply):
    episode.add({"content": reply}, step := contract.step(env, reply))
    return step


def test_the_expert_wins_while_thinking_aloud(game):
    for seed in range(EVAL, EVAL + 6) if game.spec.id == "ALFWorld-v0" else (3, EVAL):
        episode = contract.start(game, seed)
        assert re.search("task", episode.messages[0]["content"], re.IGNORECASE) and episode.actions
        while not episode.done:
            step = say(game, episode, f"Thought: I could look around.\nAction: {contract.expert_action(game)}.\n")
            assert not step.invalid
        assert episode.success and episode.terminated and episode.reward == pytest.approx(1)


def test_nonsense_is_invalid_and_the_step_limit_truncates(game, monkeypatch):
    monkeypatch.setattr(game.unwrapped, "max_steps", 2)
    episode = contract.start(game, 1)
    assert say(game, episode, "xyzzy").invalid and not episode.done
    assert say(game, episode, "").invalid and episode.truncated and not episode.terminated and not episode.success


def test_a_seed_replays_after_other_games(game):
    def transcript(seed):
        episode = contract.start(game, seed)
        say(game, episode, next(action for action in episode.actions if action.startswith(("open", "go", "take"))))
        return episode.messages, episode.actions

    first, other, again = transcript(5), transcript(EVAL + 1), transcript(5)
    assert first == again != other


def test_evaluation_tasks_are_not_training_tasks(game):
    if game.spec.id == "ALFWorld-v0":
        with pytest.raises(envs.UsageError, match=r"another train_split.*valid_unseen"):
            envs.make("ALFWorld-v0", train_split="absent")
    else:
        training, evaluation = ({task[1] for task in split} for split in game.unwrapped.splits)
        assert training and evaluation and not training & evaluation


def test_a_fatal_mistake_in_scienceworld_only_takes_back_the_progress():
    with closing(envs.make("ScienceWorld-v0")) as env:
        episode = contract.start(env, 3)
        while episode.reward == 0:
            say(env, episode, contract.expert_action(env))
        say(env, episode, "focus on air")
        assert episode.terminated and not episode.success and episode.reward == 0


def test_bisection_wins_gems_guessing_game_and_a_near_miss_is_no_success():
    env = envs.make("GEM-v0", game="GuessTheNumber-v0-easy")
    for seed in range(10):
        episode, low, high = contract.start(env, seed), 1, 10
        while not episode.done:
            guess = (low + high) // 2
            hint = say(env, episode, f"Thought: it is not 99.\nAction: {guess}").observation
            low, high = (guess + 1, high) if "higher" in hint else (low, guess - 1)
        assert episode.success and episode.reward == 1
    episode = contract.start(env, seed)
    while not episode.done:
        say(env, episode, f"\\boxed{{{guess % 10 + 1}}}")
    assert episode.reward > 0 and not episode.success
    assert say(env, contract.start(env, 0), "no idea").invalid


@pytest.mark.parametrize(
    ("name", "move"),
    [
        ("Sudoku", "1 1 1"),
        ("Minesweeper", "reveal 0 0"),
        ("TowerofHanoi", "A C"),
        ("Game2048", "left"),
        ("Sokoban", "up"),
    ],
)
def test_gem_shows_the_board_and_takes_plain_moves(name, move):
    env = envs.make("GEM-v0", game=f"{name}-v0-easy")
    episode, inner = contract.start(env, 0), env.unwrapped.game
    assert episode.messages[1]["content"] == inner.get_task_suffix().strip()
    step = say(env, episode, f"Action: {move}")
    assert not step.invalid and step.observation.endswith(inner.get_task_suffix().strip())


def test_a_gem_game_without_a_board_opens_with_its_rules():
    assert "Mastermind" in envs.make("GEM-v0", game="Mastermind-v0-easy").reset(seed=0)[0]


@pytest.mark.parametrize("env_id", SETTINGS)
def test_a_short_run_trains_through_workers(env_id, model_dir, tmp_path):
    kwargs = settings_of(env_id) | ({} if env_id == "GEM-v0" else {"max_steps": 2})
    sizes = {"num_envs": 2, "env_workers": 2, "num_steps": 2, "total_timesteps": 8, "eval_episodes": 1}
    args = make_args(model_dir(), env_id=env_id, env_kwargs=json.dumps(kwargs), run_dir=str(tmp_path), **sizes)
    assert ppo.main(args)["global_step"] == 8
    for row in read_lines(tmp_path / "metrics.jsonl"):
        assert row["charts/env_failures"] == 0 and row["losses/initial_log_ratio"] < 1e-3 < row["losses/grad_norm"]
