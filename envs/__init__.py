"""Text environments, the pool that plays them, and the logs they leave. Nothing here imports torch.

`make`, `match_action` and `UsageError` are for your own code. The rest serves the two scripts.
"""

from envs.command import command
from envs.dashboard import Dashboard
from envs.episodes import Episode, Message, Record
from envs.errors import UsageError
from envs.loader import make, parse_kwargs
from envs.logs import Log
from envs.parsing import match_action
from envs.pool import Pool
from envs.runs import RunFolder

__all__ = [
    "Dashboard",
    "Episode",
    "Log",
    "Message",
    "Pool",
    "Record",
    "RunFolder",
    "UsageError",
    "command",
    "make",
    "match_action",
    "parse_kwargs",
]
