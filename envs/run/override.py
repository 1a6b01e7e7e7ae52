"""Replace pieces of a script from a file of your own."""

from difflib import get_close_matches
from types import ModuleType
from typing import Any

from envs.errors import UsageError


def override(script: ModuleType, /, **pieces: Any) -> None:
    """Put each piece in place of the script's function, class or constant of that name, which must exist."""
    for name in pieces:
        if not hasattr(script, name):
            nearest = get_close_matches(name, vars(script), n=1)
            hint = f"Did you mean {nearest[0]}?" if nearest else "To change a method, replace Agent with a subclass."
            raise UsageError(f"{script.__name__} has no {name} to replace. {hint}")
    vars(script).update(pieces)
