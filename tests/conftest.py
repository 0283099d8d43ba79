import gc
import os
import sys

import gin
import hypothesis
import pytest
import torch

from alf_lite.context import Run
from alf_lite.system.seeds import seed_generators

hypothesis.settings.register_profile("quick", derandomize=True, deadline=None, max_examples=40, database=None)
hypothesis.settings.load_profile("quick")
torch.set_num_threads(1)
# As ``import_grpc`` does, since a test may import gRPC before that runs.
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")


def pytest_collectstart():
    """A module or tensor among a test's parameters is made when its file is imported, before any fixture runs."""
    seed_generators(0)


def pytest_collection_finish():
    """The garbage collector would otherwise walk all of torch and of the collected tests again and again."""
    gc.freeze()


@pytest.fixture(autouse=True, scope="session")
def _own_signing_key(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_DATA_HOME", str(tmp_path_factory.mktemp("data")))
        yield


@pytest.fixture(autouse=True)
def _fresh_state(tmp_path, monkeypatch, request):
    """Each test starts seeded, with no gin bindings and a new current run, in an empty folder."""
    seed_generators(0)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / ".cache"))
    if not request.node.get_closest_marker("compiles"):  # Otherwise a conf's compile = 'auto' would add seconds to it.
        monkeypatch.setenv("CXX", "no-such-compiler")
    modules = set(sys.modules)
    yield
    gin.clear_config()
    for name in sys.modules.keys() - modules:  # A later test's workers could not import what this one wrote.
        if str(getattr(sys.modules[name], "__dict__", {}).get("__file__")).startswith(str(tmp_path)):
            del sys.modules[name]
    Run()
