"""Text environments, the pool that plays them, and the logs they leave. Nothing here imports torch.

`make`, `match_action`, `find_call`, `choose_task`, `Tasks`, `Described`, `Prompts` and `override` are for your own
code. The rest serves the scripts. To write an environment, read `contract.py` and one file in `games/`.
"""

from envs.compat import keep_old_modules
from envs.contract import choose_task
from envs.episodes import Episode, Message, Record
from envs.errors import UsageError
from envs.games.prompts import Prompts
from envs.games.worded import Described
from envs.logs import Log
from envs.parsing import match_action
from envs.pool import Pool
from envs.pool.loader import make, parse_kwargs
from envs.run.command import command
from envs.run.dashboard import Dashboard
from envs.run.folder import RunFolder
from envs.run.override import override
from envs.tasks import Tasks
from envs.tools import find_call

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
    "override",
    "parse_kwargs",
]

keep_old_modules()
