"""Play many environments side by side, for training and for evaluation."""

from collections.abc import Callable
from dataclasses import asdict
from typing import Any

from tqdm import tqdm

from envs import contract
from envs.episodes import Episode, Message, summarize
from envs.errors import warn
from envs.loader import make

FIRST_EVAL_SEED = 1_000_000_000  # training seeds stay below it


class Pool:
    """`episodes[i]` is the training episode in progress in environment i."""

    def __init__(self, env_id: str, env_kwargs: dict[str, Any], size: int, seed: int) -> None:
        self.envs = [make(env_id, **env_kwargs) for _ in range(size)]
        self.next_seed = seed * 1_000_003
        self.episodes = [self._start(slot) for slot in range(size)]
        self._latest: list[list[Episode]] = [[] for _ in range(size)]
        self._finished: list[list[Episode]] = [[] for _ in range(size)]

    def preference(self, name: str, default: int) -> int:
        """A setting that the environment states as an attribute, such as `history_turns`."""
        value = contract.preference(self.envs[0], name)
        return default if value is None else value

    def expert_action(self, slot: int) -> str:
        return contract.expert_action(self.envs[slot])

    def step(self, replies: list[Message]) -> list[Episode]:
        """Give each environment its reply. Returns the episodes stepped; new ones replace those that ended."""
        stepped = list(self.episodes)
        for slot, (episode, reply) in enumerate(zip(stepped, replies, strict=True)):
            contract.advance(self.envs[slot], episode, reply)
            if episode.done:
                self._finished[slot].append(episode)
                self.episodes[slot] = self._start(slot)
        return stepped

    def report(self) -> tuple[list[Episode], dict[str, float]]:
        """The episodes that ended since the last report, and figures that do not favour short episodes.

        Each environment has one vote, cast by the episodes it finished last. Until all can vote there are no figures,
        because the first episodes to end are the short ones, which are often all wins or all losses.
        """
        finished = [episode for group in self._finished for episode in group]
        self._latest = [new or old for new, old in zip(self._finished, self._latest, strict=True)]
        self._finished = [[] for _ in self.envs]
        return finished, summarize(self._latest) if all(self._latest) else {}

    def evaluate(
        self, policy: Callable[[list[Episode]], list[Message]], count: int, label: str = "Evaluation"
    ) -> dict[str, float]:
        """Play a fixed set of episodes, which training never sees, to their ends. Training episodes start over."""
        episodes: list[Episode] = []
        playing: dict[int, Episode] = {}
        with tqdm(total=count, desc="Evaluating", unit=" episodes", leave=False, disable=None) as bar:
            while playing or len(episodes) < count:
                for slot, env in enumerate(self.envs):
                    if slot not in playing and len(episodes) < count:
                        playing[slot] = contract.start(env, FIRST_EVAL_SEED + len(episodes))
                        episodes.append(playing[slot])
                for slot, reply in zip(list(playing), policy(list(playing.values())), strict=True):
                    contract.advance(self.envs[slot], playing[slot], reply)
                    if playing[slot].done:
                        del playing[slot]
                        bar.update()
        self.episodes = [contract.start(env, old.seed) for env, old in zip(self.envs, self.episodes, strict=True)]
        result = {"episodes": count, **summarize([episodes])}
        scores = "success {success_rate:.2f}, return {mean_return:.2f}".format(**result)
        tqdm.write(f"{label}: {scores} on {count} new episodes.")
        return result

    def state_dict(self) -> dict[str, Any]:
        """Plain data for a checkpoint, to be taken after a report."""
        return {
            "next_seed": self.next_seed,
            "episodes": [asdict(episode) for episode in self.episodes],
            "latest": [[asdict(episode) for episode in group] for group in self._latest],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the episodes in progress by replaying their seeds and replies."""
        self.next_seed = state["next_seed"]
        self._latest = [[Episode(**episode) for episode in group] for group in state["latest"]]
        saved = [Episode(**episode) for episode in state["episodes"]]
        lost = [slot for slot, episode in enumerate(saved) if not self._replays(slot, episode)]
        self.episodes = [self._start(slot) if slot in lost else episode for slot, episode in enumerate(saved)]
        if lost:
            warn(f"{len(lost)} episodes did not replay from their seeds and were reset.")

    def close(self) -> None:
        for env in self.envs:
            env.close()

    def _start(self, slot: int) -> Episode:
        self.next_seed += 1
        return contract.start(self.envs[slot], self.next_seed % FIRST_EVAL_SEED)

    def _replays(self, slot: int, saved: Episode) -> bool:
        replay = contract.start(self.envs[slot], saved.seed)
        for reply in saved.replies:
            if replay.done or replay.messages != saved.messages[: len(replay.messages)]:
                return False
            contract.advance(self.envs[slot], replay, reply)
        return replay == saved
