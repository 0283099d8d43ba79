"""The runs that model version 2's release wrote play and resume as they did there. Never edit ``fixtures/v2``."""

import json
import shutil
from pathlib import Path

import pytest
import torch

from tests import stored_runs
from tests.building import ROOT

FIXTURES = ROOT / "tests/fixtures"
PINNED = json.loads((FIXTURES / "v2/numbers.json").read_text())
# Processors round differently, and Adam's first steps magnify that.
CLOSE = {"rel": 2e-3, "abs": 2e-4}


@pytest.fixture(params=stored_runs.RUNS)
def folder(request):
    if request.param.endswith("mujoco"):
        pytest.importorskip("mujoco")
    shutil.copy(FIXTURES / "v1" / stored_runs.EPISODE, ".")
    return shutil.copytree(FIXTURES / "v2" / request.param, Path(request.param))


def test_a_stored_run_takes_the_actions_that_it_did(folder):
    assert stored_runs.actions_of(folder) == pytest.approx(PINNED[folder.name]["actions"], abs=1e-5)
    assert stored_runs.returns_of(folder) == pytest.approx(PINNED[folder.name]["returns"], **CLOSE)


def test_a_stored_run_resumes_as_it_did(folder):
    assert stored_runs.resumed(folder) == pytest.approx(PINNED[folder.name]["resumed"], **CLOSE)
    assert torch.load(folder / "train/algorithm/ckpt-6/model.pt", weights_only=True)["model_version"] == 2
