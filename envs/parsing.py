"""Find the action in a free-text reply."""

import re
from collections.abc import Sequence


def action_part(reply: str) -> str:
    """What follows the last "Action:", so that thoughts before it name nothing; otherwise the whole reply."""
    return re.split(r"\baction\W{0,2}:", reply, flags=re.IGNORECASE)[-1]


def match_action(reply: str, actions: Sequence[str]) -> str | None:
    """The action that a reply names first, in whole words and any case; the longest of those that start together."""
    if reply in actions:
        return reply
    text = _words(action_part(reply))
    named = [action for action in actions if _words(action).strip() and _words(action) in text]
    return min(named, key=lambda action: (text.index(_words(action)), -len(action)), default=None)


def _words(text: str) -> str:
    return " " + " ".join(re.findall(r"[^\W_]+", text.casefold())) + " "


def command_in(reply: str, actions: Sequence[str]) -> str:
    """The line that a reply types into a game's own parser, spelt as the game lists it if it does."""
    if reply in actions:
        return reply
    line = next(iter(action_part(reply).strip(" \t\r\n*`").splitlines()), "").strip(" \t>*`'\".")
    return next((action for action in actions if _words(action) == _words(line)), line)
