from pathlib import Path

import pytest

from alf_lite import UserError
from alf_lite.system.learners import LearnerGroup
from tests.building import ROOT, Spy, metrics_of, trainer_for, world
from tests.isolation import run_isolated

_LAUNCH = "torchrun", "--nproc-per-node=2", "--master-addr=127.0.0.1", "--master-port=29500"


@pytest.mark.slow
def test_two_learners_on_half_each_match_one_on_the_whole_and_share_one_run_folder():
    output = run_isolated(*_LAUNCH, ROOT / "tests/distributed/two_learners.py")
    (folder,) = Path("runs").iterdir()
    assert output.count("Run folder") == 2 and output.count("resuming from") == 1
    rows = [line.split(",") for line in (folder / "episodes.csv").read_text().splitlines()[1:]]
    assert len(rows) == metrics_of(folder)[-1]["env_steps"] == 800
    assert {int(row[1]) for row in rows} == set(range(16))


_BRIEF = """
from alf_lite.system.learners import LearnerGroup
import sys, torch
if sys.argv[1] == "user":
    torch.distributed.init_process_group("gloo")
group = LearnerGroup(data_parallel=True, device="cpu")
import torch._dynamo
for _ in range(20):
    assert group.total(torch.ones(100)).sum() == 200 and group.gather(group.rank) == [0, 1]
"""


@pytest.mark.slow
def test_learners_end_cleanly_straight_after_an_exchange():
    """It is a race with Gloo's threads, so there are several tries."""
    Path("brief.py").write_text(_BRIEF)
    for starter in ("alf_lite", "user") * 6:
        assert "terminate called" not in run_isolated(*_LAUNCH, "brief.py", starter)


def test_data_parallel_without_torchrun_is_refused():
    with pytest.raises(UserError, match="torchrun"):
        trainer_for(lambda: world("Counter"), Spy, data_parallel=True)


def test_more_learners_than_gpus_is_refused_by_name(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "4")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    monkeypatch.setattr("torch.cuda.is_available", lambda: True)
    monkeypatch.setattr("torch.cuda.device_count", lambda: 2)
    with pytest.raises(UserError, match="started 4 learners here, but each needs a GPU, and there are 2"):
        LearnerGroup(data_parallel=True)
