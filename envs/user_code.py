"""Import what the user names on the command line."""

import importlib
import importlib.util
import sys
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from pkgutil import iter_modules
from types import ModuleType
from typing import Any

from envs.errors import UsageError, warn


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
        path = Path(source).resolve()
        beside = [path.parent / "envs", Path("envs").resolve()]
        with _sharing_the_name([*path.parents, *beside]):
            return _import_file(path)
    if "" not in sys.path:
        sys.path.append("")  # an installed command does not look in the working folder by itself
    try:
        with _sharing_the_name([Path("envs").resolve()]):
            return importlib.import_module(source)
    except ImportError as error:
        raise UsageError(f"Cannot import {source}: {error}. Install it, or correct {flag}.") from error


@cache
def _import_file(path: Path) -> ModuleType:
    """Import a file so that it finds its neighbours, as `import helpers` or `from . import helpers`."""
    package = ModuleType(f"envs_folder_{zlib.crc32(bytes(path.parent))}")
    package.__path__ = [str(path.parent)]
    sys.modules.setdefault(package.__name__, package)
    sys.path.append(str(path.parent))
    spec = importlib.util.spec_from_file_location(f"{package.__name__}.{path.stem.replace('.', '_')}", path)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@contextmanager
def _sharing_the_name(folders: list[Path]) -> Iterator[None]:
    """If one of the folders is the user's own `envs`, let `import envs.helpers` find its files beside ours."""
    ours = sys.modules["envs"]
    namesakes = (folder for folder in folders if folder.name == "envs" and any(folder.glob("*.py")))
    theirs = next((folder for folder in namesakes if not folder.samefile(ours.__path__[0])), None)
    if theirs is None:
        yield
        return
    way_out = "Import your files relatively (from . import helpers), or rename your folder."
    if str(theirs) not in ours.__path__:
        ours.__path__.append(str(theirs))
        sys.path.append(str(theirs.parent))  # the rest of their project
        if hidden := [file.name for file in iter_modules([str(theirs)]) if f"envs.{file.name}" in sys.modules]:
            warn(f"envs.{hidden[0]} is cleanturn's module, not the one in {theirs}. {way_out}")
    try:
        yield
    except (ImportError, AttributeError) as error:
        if "'envs" not in str(error):
            raise
        raise UsageError(f"{error}. The folder {theirs} has the name of cleanturn's package. {way_out}") from error
