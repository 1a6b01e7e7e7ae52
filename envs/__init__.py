"""Text environments, the pool that plays them, and the logs they leave. Nothing here imports torch."""

from envs.dashboard import Dashboard
from envs.episodes import Episode, Message
from envs.errors import UsageError
from envs.loader import make, parse_kwargs
from envs.parsing import match_action
from envs.pool import Pool
from envs.runs import RunFolder

__all__ = ["Dashboard", "Episode", "Message", "Pool", "RunFolder", "UsageError", "make", "match_action", "parse_kwargs"]
