"""Import what the user names on the command line."""

import importlib
import importlib.util
import sys
from collections.abc import Callable
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

from envs.errors import UsageError


def find(spec: str, flag: str) -> Callable[..., Any]:
    """The class or function that `file.py:name` or `module:name` means."""
    source, _, name = spec.rpartition(":")
    if not source:
        raise UsageError(f"Write {spec} in {flag} as file.py:name or module:name.")
    found: Callable[..., Any] | None = getattr(load(source, flag), name, None)
    if not callable(found):
        raise UsageError(f"{source} defines no class {name}, nor such a function. Correct the name in {flag}.")
    return found


def load(source: str, flag: str) -> ModuleType:
    if source.endswith(".py"):
        if not Path(source).is_file():
            raise UsageError(f"There is no file {source}. Correct the path in {flag}.")
        return _import_file(Path(source).resolve())
    if "" not in sys.path:
        sys.path.append("")  # an installed command does not look in the working folder by itself
    try:
        return importlib.import_module(source)
    except ImportError as error:
        raise UsageError(f"Cannot import {source}: {error}. Install it, or correct {flag}.") from error


@cache
def _import_file(path: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(f"envs_file_{path.stem}", path)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.path.append(str(path.parent))  # so that the file can import its neighbours, as when it is run
    spec.loader.exec_module(module)
    return module
