"""A dataclass of flags: which were given, which belong to the policy, and their form in a JSON file."""

import json
from dataclasses import fields
from enum import Enum
from pathlib import PurePath
from types import UnionType
from typing import Annotated, Any, Self, TypeVar, Union, get_args, get_origin, get_type_hints

from envs.errors import UsageError

Value = TypeVar("Value")
_MARK = object()
Saved = Annotated[Value, _MARK]  # `name: Saved[float]` is stored with the adapter, and restored by --init-adapter


class Flags:
    """Remembers which flags the caller named, since a flag may be given at its default value."""

    __slots__ = ("named",)  # which keeps it out of `vars(args)`
    named: set[str]

    def __new__(cls, *_: Any, **values: Any) -> Self:
        flags = super().__new__(cls)
        # `dataclasses.replace` names every field, which says nothing of what its caller meant.
        flags.named = set(values) if len(values) < len(fields(cls)) else set()  # type: ignore[arg-type]
        return flags


def given(args: Any) -> set[str]:
    """The flags that were named or changed."""
    changed = {name for name, default in vars(type(args)()).items() if getattr(args, name) != default}
    return changed | getattr(args, "named", set())


def marked_saved(args: Any) -> list[str]:
    hints = get_type_hints(type(args), include_extras=True)
    return [name for name, hint in hints.items() if _MARK in getattr(hint, "__metadata__", ())]


def spelled(name: str) -> str:
    return "--" + name.replace("_", "-")


def to_json(settings: dict[str, Any]) -> dict[str, Any]:
    """The settings as a JSON file gives them back."""
    plain = {}
    for name, value in settings.items():
        try:
            plain[name] = json.loads(json.dumps(value, default=_plain))
        except TypeError as error:
            raise UsageError(
                f"{spelled(name)} cannot be saved with the run, because {error}. A flag may be a number, a string, a "
                "Path, an Enum, or a tuple, list or dict of those."
            ) from error
    return plain


def from_json(kind: type, settings: dict[str, Any]) -> dict[str, Any]:
    """Give each saved setting the type that its flag has in `kind`."""
    hints = get_type_hints(kind)
    return {name: _typed(value, hints[name]) for name, value in settings.items()}


def _plain(value: Any) -> Any:
    if isinstance(value, PurePath):
        return str(value)
    if isinstance(value, Enum):
        return value.value
    raise TypeError(f"it holds a {type(value).__name__}")


def _typed(value: Any, hint: Any) -> Any:
    for option in get_args(hint) if get_origin(hint) in (Union, UnionType) else [hint]:
        kind, members = get_origin(option) or option, get_args(option) or (Any,)
        if kind is dict and isinstance(value, dict):
            return {key: _typed(member, members[-1]) for key, member in value.items()}
        if kind is tuple and isinstance(value, list) and len(members) == len(value) and ... not in members:
            return tuple(map(_typed, value, members))
        if isinstance(value, list) and get_origin(option):
            return (list if kind is list else tuple)(_typed(member, members[0]) for member in value)
        if value is not None and isinstance(kind, type) and issubclass(kind, PurePath | Enum):
            return kind(value)
    return value
