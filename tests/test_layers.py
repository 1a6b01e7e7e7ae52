"""Imports point one way."""

import ast
from pathlib import Path

import pytest

import envs

PACKAGE = Path(envs.__file__).parent
LAYERS = ["top", "games", "adapters", "chat", "pool", "logs", "run", "compat"]  # each may import those before it
FILES = [file for file in sorted(PACKAGE.rglob("*.py")) if file.parent != PACKAGE or not file.name.startswith("__")]


def layer(name):
    assert name in LAYERS or (PACKAGE / f"{name}.py").exists(), f"envs.{name} is an old name, or an export"
    return LAYERS.index(name if name in LAYERS else "top")


def imported(file):
    """The part after `envs.` of everything that a file imports from the package."""
    for node in ast.walk(ast.parse(file.read_text("utf-8"))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            paths = [(prefix + alias.name).split(".") for alias in node.names]
            yield from (path[1] for path in paths if path[0] == "envs")


@pytest.mark.parametrize("file", FILES, ids=lambda file: str(file.relative_to(PACKAGE)))
def test_a_module_imports_only_from_its_own_folder_and_those_before_it(file):
    own = layer(file.relative_to(PACKAGE).parts[0].removesuffix(".py"))
    assert [name for name in imported(file) if layer(name) > own] == []
