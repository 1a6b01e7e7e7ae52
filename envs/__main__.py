"""Work with an environment, without a model."""

import json
import textwrap
from contextlib import closing
from importlib import import_module
from itertools import islice
from pathlib import Path
from typing import Any

import gymnasium as gym
import tyro
from tqdm import tqdm

try:
    from envs import Pool, UsageError, command, contract, make, parse_kwargs
    from envs.logs.recording import Policy, play
    from envs.pool.checkup import check_up
    from envs.pool.loader import OWN, WORDED
    from envs.run.report import render_report
except ImportError as error:
    error.add_note("If a folder of yours named envs hides cleanturn's, run this as: python -P -m envs")
    raise


def record(
    env_id: str,
    out: Path,
    env_kwargs: str = "{}",
    policy: Policy = "random",
    epsilon: float = 0.0,
    episodes: int = 100,
    seed: int = 1,
) -> None:
    """Write episodes with the true log-probability of each reply, for ppo-offline.

    Args:
        env_id: a registered id, module:Id-v0, or path/to/file.py:ClassName
        out: a new JSON Lines file
        env_kwargs: a JSON object of arguments for the environment
        policy: choose uniformly among the listed actions, or ask the environment's expert
        epsilon: the share of turns in which the expert acts at random instead
        episodes: how many to play
        seed: seeds the episodes and the choices
    """
    if not 0 <= epsilon <= 1 or episodes < 1 or seed < 0:
        raise UsageError("--epsilon must be between 0 and 1, --episodes at least 1 and --seed at least 0.")
    if out.is_file() and out.stat().st_size:
        raise UsageError(f"{out} already exists. Delete it, or choose another --out.")
    turns, wins, total = 0, 0, 0.0
    with closing(Pool(env_id, parse_kwargs(env_kwargs), 1, seed)) as pool:
        try:
            out.parent.mkdir(parents=True, exist_ok=True)
            file = out.open("w", encoding="utf-8")
        except OSError as error:
            raise UsageError(f"Cannot write {out}: {error.strerror}. Choose another --out.") from error
        with file:
            played = islice(play(pool, policy, epsilon, seed), episodes)
            for episode in tqdm(played, "Recording", episodes, leave=False, unit=" episodes", disable=None):
                file.write(json.dumps(episode.record()) + "\n")
                turns, wins, total = turns + len(episode.replies), wins + episode.success, total + episode.reward
    print(f"Wrote {episodes:,} episodes, {turns:,} turns, to {out}: success {wins / episodes:.2f}, ", end="")
    print(f"return {total / episodes:.2f}.")


def list_ids() -> None:
    """Show the ids that --env-id takes."""
    for env_id, entry_point in OWN.items():
        module = import_module(entry_point.split(":")[0])
        print(f"{env_id:24}{str(module.__doc__).splitlines()[0]}")
    for start, wording in WORDED.items():
        ids = [env_id for env_id, spec in gym.registry.items() if str(spec.entry_point).startswith(start)]
        print(
            textwrap.fill(" ".join(ids), 120, initial_indent=f"\n{wording.__name__} in words: ", break_on_hyphens=False)
        )
    print("\nAlso module:Id-v0, and path/to/file.py:ClassName.")


def play_by_hand(env_id: str, env_kwargs: str = "{}", seed: int = 1) -> None:
    """Be the agent for one episode. Type ? for the expert's action.

    Args:
        env_id: a registered id, module:Id-v0, or path/to/file.py:ClassName
        env_kwargs: a JSON object of arguments for the environment
        seed: chooses the episode; from 1000000000 up, one for evaluation
    """
    if not 0 <= seed < 2**32:
        raise UsageError("--seed must be at least 0 and under 2**32.")
    with closing(make(env_id, **parse_kwargs(env_kwargs))) as env:
        episode = contract.start(env, seed)
        print(*(message["content"] for message in episode.messages), sep="\n\n")
        for tool in episode.tools:
            print(f"Tool: {json.dumps(tool['function'], ensure_ascii=False)}")
        while not episode.done:
            if actions := episode.actions:
                print(f"Actions: {' | '.join(actions[:30])}", f"... {len(actions)} in all" if len(actions) > 30 else "")
            try:
                reply = input("> ")
            except EOFError:
                return
            if reply.strip() == "?":
                print(f"The expert says: {contract.expert_action(env)}" if contract.has_expert(env) else "No expert.")
                continue
            episode.add({"content": reply}, step := contract.step(env, reply))
            print(f"{step.observation}\n(reward {step.reward:g}{', not an action' * step.invalid})")
    ending = "terminated" if episode.terminated else "truncated"
    print(f"The episode {ending} {'in success' if episode.success else 'without success'}, return {episode.reward:g}.")


def check(env_id: str, env_kwargs: str = "{}", episodes: int = 20, evaluation: bool = False) -> None:
    """Test the contract and seeding, and measure baselines, speed and context length.

    Args:
        env_id: a registered id, module:Id-v0, or path/to/file.py:ClassName
        env_kwargs: a JSON object of arguments for the environment
        episodes: how many for each baseline
        evaluation: play the evaluation episodes, not training ones
    """
    if episodes < 1:
        raise UsageError("--episodes must be at least 1.")
    with closing(Pool(env_id, parse_kwargs(env_kwargs), 1, seed=0)) as pool:
        first = contract.FIRST_EVAL_SEED if evaluation else 0
        check_up(pool, range(first, first + episodes))


def report(runs: tuple[Path, ...], /, out: Path | None = None) -> None:
    """Build the report of a run, or overlay several.

    Args:
        runs: run folders, finished or not
        out: the HTML file; by default report.html, in the run's folder if there is one run
    """
    if not runs:
        raise UsageError("Name at least one run folder.")
    page, out = render_report(runs), out or (runs[0] if len(runs) == 1 else Path()) / "report.html"
    try:
        out.write_text(page, encoding="utf-8", errors="replace")
    except OSError as error:
        raise UsageError(f"Cannot write {out}: {error.strerror}. Choose another --out.") from error
    print(f"Wrote {out}")


if __name__ == "__main__":
    commands: dict[str, Any] = {
        "list": list_ids,
        "play": play_by_hand,
        "check": check,
        "record": record,
        "report": report,
    }
    with command():
        tyro.extras.subcommand_cli_from_dict(commands, prog="python -m envs", description=__doc__)
