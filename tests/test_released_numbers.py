"""Each algorithm family trains as it did in the release that wrote ``fixtures/v1``, and its runs open as they did."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from tests import pinning
from tests.building import ROOT

V1 = ROOT / "tests/fixtures/v1"
PINNED = json.loads((V1 / "numbers.json").read_text())
# Processors round differently, and Adam's first steps magnify that.
CLOSE = {"rel": 2e-3, "abs": 2e-4}
# Each collector takes seconds to start. The quick tests have them in the stored run ``apex``.
WITH_COLLECTORS = ("impala", "appo", "apex with one shard")


@pytest.mark.parametrize(
    "family", [pytest.param(each, marks=[pytest.mark.slow] * (each in WITH_COLLECTORS)) for each in pinning.FAMILIES]
)
def test_a_seeded_run_has_the_released_losses_and_weights(family):
    found = pinning.numbers_of(family, "TrainerConfig.model_version = 2")
    assert len(found["losses"]) >= 4
    assert found["losses"] == pytest.approx(PINNED[family]["losses"], **CLOSE)
    assert found["norms"] == pytest.approx(PINNED[family]["norms"], **CLOSE)


@pytest.mark.parametrize(("family", "name"), pinning.FOLDERS.items())
def test_a_released_run_plays_and_resumes_as_it_did(family, name):
    folder = shutil.copytree(V1 / name, Path(name))
    trust = ["--trust"] * name.startswith("senses")  # These name a module of the tests.
    assert np.array(pinning.returns_of(folder, *trust)) == pytest.approx(np.array(PINNED[family]["returns"]), **CLOSE)
    # Corrected updates take other steps, but from the same weights.
    close = {"rel": 0.05, "abs": 0.05} if family in ("apex", "senses sac") else CLOSE
    assert pinning.resumed(folder, *trust) == pytest.approx(PINNED[family]["resumed"], **close)
    earlier = pinning.returns_of(folder, "--checkpoint_step=4", *trust)
    assert np.array(earlier) == pytest.approx(np.array(PINNED[family]["returns"]), **CLOSE)
