"""One environment of a pool, wherever it runs. A failure costs its episode, and repeated failure stops the run."""

from collections.abc import Callable
from typing import Any

from envs import contract
from envs.episodes import Episode, Message
from envs.errors import EnvironmentFailure, warn
from envs.pool.host import Host, Result
from envs.pool.worker import Worker

MAX_FAILURES_IN_A_ROW = 5  # of one environment, with no episode finished in between


class Slot:
    def __init__(self, number: int, host: Host | Worker) -> None:
        self.number, self.host = number, host
        self.failures = self.failures_in_a_row = 0
        self.warned = False

    def call(self, function: Callable[..., Result], *args: Any) -> Result:
        return self.host.call(self.number, function, *args)

    def start(self, seed: int) -> Episode:
        while True:
            try:
                return self.call(contract.start, seed)
            except EnvironmentFailure as failure:
                self._count(failure)
            # The seed may be the cause. Another low part keeps it in its split, as those begin at whole millions.
            seed = seed - seed % 1_000_000 + (seed + 500_009) % 1_000_000

    def advance(self, episode: Episode, reply: Message) -> None:
        try:
            if not self.host.holds(self.number) and not self.replays(episode):
                raise EnvironmentFailure("Another environment took the worker down, and this episode did not replay.")
            episode.add(reply, self.call(contract.step, reply["content"]))
        except EnvironmentFailure as failure:
            episode.fail(reply, str(failure))
            self._count(failure)
        else:
            self.failures_in_a_row *= not episode.done
            if self.number == 0 and not self.warned and len(episode.messages) > 2 * episode.max_turns:
                self.warned = True
                warn(
                    f"An episode was cut at {episode.max_turns:,} turns. Have the environment end or truncate its own."
                )

    def replays(self, saved: Episode) -> bool:
        """Bring the environment to where the episode stands, by its seed and replies. Says whether that worked."""
        try:
            replay = self.call(contract.start, saved.seed)
            for reply in saved.replies:
                if replay.done or replay.messages != saved.messages[: len(replay.messages)]:
                    return False
                replay.add(reply, self.call(contract.step, reply["content"]))
        except EnvironmentFailure:
            return False
        return replay == saved

    def _count(self, failure: EnvironmentFailure) -> None:
        self.failures, self.failures_in_a_row = self.failures + 1, self.failures_in_a_row + 1
        if self.failures_in_a_row >= MAX_FAILURES_IN_A_ROW:
            stop = f"Environment {self.number} failed {self.failures_in_a_row} times in a row. The last time:"
            raise EnvironmentFailure(f"{stop}\n{failure}") from None
        if self.failures == 1:
            cause = str(failure).splitlines()[-1][:200]
            warn(f"Environment {self.number} failed and restarts; further failures are only counted. {cause}")
