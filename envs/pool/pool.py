"""Play many environments side by side, for training and for evaluation."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import asdict
from typing import Any

from tqdm import tqdm

from envs import contract
from envs.contract import FIRST_EVAL_SEED, FIRST_VALIDATION_SEED
from envs.episodes import Episode, Message, same_replies, summarize
from envs.errors import UsageError, warn
from envs.pool import ranks
from envs.pool.host import Host
from envs.pool.slots import Slot
from envs.pool.worker import Worker

Policy = Callable[[list[Episode]], list[Message]]


class Pool:
    """`episodes[i]` is the training episode in progress in environment i.

    Under torchrun each process has a pool with seeds of its own, and metrics, evaluations and checkpoints span all.
    """

    def __init__(
        self, env_id: str, env_kwargs: dict[str, Any], size: int, seed: int, workers: int = 0, timeout: float = 120
    ) -> None:
        self.workers = [Worker(env_id, env_kwargs, timeout) for _ in range(min(workers, size))]
        self.hosts: list[Host | Worker] = [*self.workers] or [Host(env_id, env_kwargs)]
        self.slots = [Slot(number, self.hosts[number % len(self.hosts)]) for number in range(size)]
        self._threads = [ThreadPoolExecutor(1) for _ in self.workers]  # each only waits for its worker
        self.next_seed = seed * 1_000_003
        self._latest: list[list[Episode]] = [[] for _ in range(size)]
        self._finished: list[list[Episode]] = [[] for _ in range(size)]
        try:
            self.episodes = list(self._start(list(range(size))).values())
        except BaseException:
            self.close()
            raise

    @property
    def failures(self) -> int:
        return sum(slot.failures for slot in self.slots)

    def preference(self, name: str, default: Any) -> Any:
        """A setting that the environment states as an attribute, such as `history_turns`."""
        value = self.slots[0].call(contract.preference, name)
        return default if value is None else value

    def expert_action(self, slot: int) -> str:
        return self.slots[slot].call(contract.expert_action)

    def step(self, replies: list[Message]) -> list[Episode]:
        """Give each environment its reply. Returns the episodes stepped; new ones replace those that ended."""
        stepped = list(self.episodes)
        self._each(Slot.advance, dict(enumerate(zip(stepped, replies, strict=True))))
        for slot, episode in self._start([slot for slot, episode in enumerate(stepped) if episode.done]).items():
            self._finished[slot].append(stepped[slot])
            self.episodes[slot] = episode
        return stepped

    def report(self) -> tuple[list[Episode], dict[str, float]]:
        """The episodes that ended since the last report, and figures that do not favour short episodes.

        Each environment counts equally, through the episodes that it finished last. There are no figures until all
        have finished one, because the first to end are the short ones, which are often all wins or all losses.
        """
        finished = [episode for group in self._finished for episode in group]
        self._latest = [new or old for new, old in zip(self._finished, self._latest, strict=True)]
        self._finished = [[] for _ in self.slots]
        return finished, summarize(self._latest) if all(self._latest) else {}

    def metrics(self, replies: list[Message]) -> tuple[list[Episode], dict[str, Any]]:
        """A report, as an iteration's metrics. `replies` are that iteration's."""
        finished, _ = self.report()
        finished, latest, replies = ranks.join(finished), ranks.join(self._latest), ranks.join(replies)
        recent = summarize(latest) if all(latest) else {}
        return finished, {
            "charts/success_rate": recent.get("success_rate"),
            "charts/episodic_return": recent.get("mean_return"),
            "charts/episodic_length": recent.get("mean_length"),
            "charts/episodes": len(finished),
            "charts/min_return": min((episode.reward for episode in finished), default=None),
            "charts/max_return": max((episode.reward for episode in finished), default=None),
            "charts/same_replies": same_replies(finished),
            "charts/reward_rate": sum(reply["reward"] != 0 for reply in replies) / len(replies),
            "charts/invalid_rate": sum("invalid" in reply for reply in replies) / len(replies),
            "charts/env_failures": sum(ranks.join([self.failures])),
        }

    def evaluate(self, policy: Policy, count: int, label: str = "Evaluation") -> dict[str, float]:
        """Play a fixed set of episodes, which training never sees, to their ends. Training episodes start over."""
        episodes = ranks.join(self._play(policy, ranks.share(range(FIRST_EVAL_SEED, FIRST_EVAL_SEED + count))))
        self.episodes = list(self._each(Slot.start, {n: (old.seed,) for n, old in enumerate(self.episodes)}).values())
        result = {"episodes": count, **summarize([episodes])}
        scores = "success {success_rate:.2f}, return {mean_return:.2f}".format(**result)
        failed = sum(episode.failure is not None for episode in episodes)
        note = f" The environment failed in {failed}, which count as losses." if failed else ""
        tqdm.write(f"{label}: {scores} on {count} new episodes.{note}")
        return result

    def validate(self, policy: Policy, count: int) -> dict[str, float]:
        """The metrics of another fixed set, for choices that must not touch the evaluation. Training episodes go on."""
        seeds = range(FIRST_VALIDATION_SEED, FIRST_VALIDATION_SEED + count)
        episodes = ranks.join(self._play(policy, ranks.share(seeds)))
        self._replay()
        return {f"validation/{name}": summarize([episodes])[name] for name in ("success_rate", "mean_return")}

    def play_out(self, policy: Policy, seeds: Sequence[int]) -> list[Episode]:
        """Whole training episodes from chosen seeds, for algorithms that do not `step`. The next report has them."""
        episodes = self._play(policy, seeds, "Playing")
        for number, episode in enumerate(episodes):
            self._finished[number % len(self.slots)].append(episode)
        return episodes

    def state_dict(self) -> dict[str, Any]:
        """Plain data for a checkpoint, to be taken after a report."""
        own = {
            "next_seed": self.next_seed,
            "failures": [slot.failures for slot in self.slots],
            "episodes": [asdict(episode) for episode in self.episodes],
            "latest": [[asdict(episode) for episode in group] for group in self._latest],
        }
        return own if ranks.size == 1 else {"ranks": ranks.join([own])}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        states = state.get("ranks", [state])
        if len(states) != ranks.size:
            raise UsageError(f"This run had {len(states)} process(es), not {ranks.size}. Resume it with as many.")
        state = states[ranks.rank]
        self.next_seed = state["next_seed"]
        self._latest = [[Episode(**episode) for episode in group] for group in state["latest"]]
        for slot, failures in enumerate(state["failures"]):
            self.slots[slot].failures = failures
        self.episodes = [Episode(**episode) for episode in state["episodes"]]
        self._replay()

    def _replay(self) -> None:
        """Restore the episodes in progress by replaying their seeds and replies."""
        going = {slot: (episode,) for slot, episode in enumerate(self.episodes) if not episode.done}
        replayed = self._each(Slot.replays, going)
        for slot, episode in self._start([slot for slot in range(len(self.slots)) if not replayed.get(slot)]).items():
            self.episodes[slot] = episode
        if lost := len(going) - sum(replayed.values()):
            warn(f"{lost} episodes did not replay from their seeds and were reset.")

    def close(self) -> None:
        for worker in self.workers:
            worker.hang_up()
        for thread in self._threads:
            thread.shutdown(cancel_futures=True)
        for host in self.hosts:
            host.close()

    def _play(self, policy: Policy, seeds: Sequence[int], label: str = "Evaluating") -> list[Episode]:
        hidden = ranks.rank > 0 or None
        episodes: list[Episode] = []
        playing: dict[int, Episode] = {}
        with tqdm(total=len(seeds), desc=label, unit=" episodes", leave=False, disable=hidden) as bar:
            while playing or len(episodes) < len(seeds):
                free = [slot for slot in range(len(self.slots)) if slot not in playing][: len(seeds) - len(episodes)]
                started = self._each(Slot.start, {slot: (seeds[n],) for n, slot in enumerate(free, len(episodes))})
                episodes += started.values()
                playing |= started
                replies = zip(playing.items(), policy(list(playing.values())), strict=True)
                self._each(Slot.advance, {slot: (episode, reply) for (slot, episode), reply in replies})
                playing = {slot: episode for slot, episode in playing.items() if not episode.done}
                bar.update(len(episodes) - len(playing) - bar.n)
        return episodes

    def _start(self, slots: list[int]) -> dict[int, Episode]:
        numbered = enumerate(slots, self.next_seed + 1)
        seeds = {slot: ((number * ranks.size + ranks.rank) % FIRST_VALIDATION_SEED,) for number, slot in numbered}
        self.next_seed += len(slots)
        return self._each(Slot.start, seeds)

    def _each(self, method: Callable[..., Any], calls: dict[int, tuple[Any, ...]]) -> dict[int, Any]:
        """Call a method of some slots, in all workers at once."""
        if not self.workers:
            return {slot: method(self.slots[slot], *args) for slot, args in calls.items()}
        threads = self._threads
        futures = {n: threads[n % len(threads)].submit(method, self.slots[n], *args) for n, args in calls.items()}
        wait(futures.values())
        return {slot: future.result() for slot, future in futures.items()}
