"""Try an environment out before training on it."""

import random
import time
from collections.abc import Callable
from statistics import median

from envs import contract
from envs.episodes import Episode, Message, summarize
from envs.errors import UsageError
from envs.pool.pool import Pool

CHARACTERS_PER_TOKEN = 4  # about right for English
Player = Callable[[Episode], str]


def check_up(pool: Pool, seeds: range) -> None:
    """Print what a pool of one environment does, or raise the first thing that would spoil training."""
    rng, slot = random.Random(0), pool.slots[0]
    listed, has_expert = bool(pool.episodes[0].actions), slot.call(contract.has_expert)
    players: dict[str, Player] = {
        "random play" if listed else "saying 'hello'": lambda episode: rng.choice(episode.actions or ["hello"])
    }
    if has_expert:
        players["expert"] = lambda _: pool.expert_action(0)
    started = time.perf_counter()
    played = {name: [_play(pool, player, seed) for seed in seeds] for name, player in players.items()}
    seconds, episodes = time.perf_counter() - started, [episode for group in played.values() for episode in group]
    turns = sum(len(episode.replies) for episode in episodes)
    _say("contract", f"kept in {len(episodes)} episodes, {turns:,} turns")

    for episode in episodes[:: max(1, len(episodes) // 5)]:
        if not slot.replays(episode):
            raise UsageError(
                f"Seeding is broken: seed {episode.seed} and the same replies gave another episode. Draw all "
                "randomness from the seed given to reset, as self.np_random does after super().reset(seed=seed)."
            )
    openings = len({str(episode.messages[:2]) for episode in episodes})
    _say("seeding", f"episodes replay from their seeds; {len(seeds)} seeds gave {openings} different openings")
    for name, group in played.items():
        _say(
            name,
            "success {success_rate:.2f}, return {mean_return:.2f}, {mean_length:.1f} turns".format(
                **summarize([group])
            ),
        )
    if not has_expert:
        _say("expert", "none")
    _say("endings", f"{sum(e.terminated for e in episodes)} terminated, {sum(e.truncated for e in episodes)} truncated")
    _say("speed", f"{turns / seconds:,.1f} steps a second, with resets")

    lists = [len(reply["actions"]) for episode in episodes for reply in episode.replies]
    if listed and not all(lists):
        raise UsageError(
            "Some turns list no actions, so they cannot be scored. List some, or use --action-mode generate."
        )
    _say(
        "actions",
        f"{min(lists)} to {max(lists)} listed at a turn" if listed else "none listed, so the policy will generate",
    )
    window = pool.preference("history_turns", -1)
    sizes = [_last_context(episode.messages, window) // CHARACTERS_PER_TOKEN for episode in episodes]
    history = "all history" if window < 0 else f"{window} turns of history"
    _say("context", f"about {median(sizes):,.0f} tokens at an episode's end, {max(sizes):,} at most, with {history}")
    if len({episode.reward for episode in next(iter(played.values()))}) == 1:
        _say("note", "without skill every return is equal, so PPO may see no signal. Clone an expert first.")


def _say(topic: str, finding: str) -> None:
    print(f"{topic + ':':16}{finding}")


def _play(pool: Pool, player: Player, seed: int) -> Episode:
    """Straight through the contract, so that a failure shows its traceback and is not forgiven."""
    episode = pool.slots[0].call(contract.start, seed)
    while not episode.done:
        reply = {"content": player(episode), "actions": episode.actions}
        episode.add(reply, pool.slots[0].call(contract.step, reply["content"]))
    return episode


def _last_context(messages: list[Message], window: int) -> int:
    """Characters that the policy reads at the last turn."""
    instructions, dialogue = (messages[:1], messages[1:-2]) if messages[0]["role"] == "system" else ([], messages[:-2])
    shown = dialogue if window < 0 else dialogue[: min(window, 1)] + dialogue[min(window, 1) :][-2 * window - 1 :]
    return sum(len(message["content"]) for message in instructions + shown)
