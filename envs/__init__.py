"""Text environments, the pool that plays them, and the logs they leave. Nothing here imports torch.

`make`, `match_action`, `find_call`, `choose_task`, `Tasks`, `Described` and `Prompts` are for your own code. The rest
serves the scripts.
"""

from envs.command import command
from envs.contract import choose_task
from envs.dashboard import Dashboard
from envs.episodes import Episode, Message, Record
from envs.errors import UsageError
from envs.loader import make, parse_kwargs
from envs.logs import Log
from envs.parsing import match_action
from envs.pool import Pool
from envs.prompts import Prompts
from envs.runs import RunFolder
from envs.tasks import Tasks
from envs.tools import find_call
from envs.worded import Described

__all__ = [
    "Dashboard",
    "Described",
    "Episode",
    "Log",
    "Message",
    "Pool",
    "Prompts",
    "Record",
    "RunFolder",
    "Tasks",
    "UsageError",
    "choose_task",
    "command",
    "find_call",
    "make",
    "match_action",
    "parse_kwargs",
]
