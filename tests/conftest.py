import importlib.util
import os
import sys
from pathlib import Path

import hypothesis
import pytest
import torch

from tiny import save_tiny_model

os.environ["OMP_NUM_THREADS"] = "1"  # for subprocesses; the tests already run side by side
torch.set_num_threads(1)
hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(scope="session")
def model_dir(tmp_path_factory):
    """model_dir("llama") is the folder of a tiny random model of that architecture."""
    root = tmp_path_factory.mktemp("models")

    def folder(architecture="llama"):
        if not (root / architecture).exists():
            save_tiny_model(architecture, root / architecture)
        return str(root / architecture)

    return folder


@pytest.fixture
def released(monkeypatch):
    """released("ppo_offline") is that script as it was."""

    def load(name):
        spec = importlib.util.spec_from_file_location(
            f"released_{name}", Path(__file__).parent / "compat/released" / f"{name}.py"
        )
        module = importlib.util.module_from_spec(spec)
        monkeypatch.setitem(sys.modules, spec.name, module)
        spec.loader.exec_module(module)
        return module

    return load
