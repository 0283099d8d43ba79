import logging
import os
import resource
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

from alf_lite import Checkpointer, UserError, algorithms, optimizers
from tests.building import build, start_python, world


def layer(value):
    module = nn.Linear(100, 100)
    nn.init.constant_(module.weight, value)
    return module


def loaded():
    module = layer(0)
    return Checkpointer("saved", net=module).load(), module.weight[0, 0].item()


def test_five_updates_a_resume_and_five_equal_ten():
    def make():
        torch.manual_seed(0)
        return build(
            lambda **kwargs: algorithms.ActorCriticAlgorithm(optimizer=optimizers.Adam(np.float64(0.01)), **kwargs),
            world("Aim", 2),
        )

    def update(algorithm, times):
        for _ in range(times):
            info = algorithm.train_sequence(batch, algorithm.get_initial_train_state(2))
            algorithm.update(batch, info, algorithm.calc_loss(batch, info))
        return algorithm

    with torch.no_grad():
        batch = make().unroll(8)
    Checkpointer("saved", algorithm=update(make(), 5)).save(5)
    straight, resumed = update(make(), 10), make()
    Checkpointer("saved", algorithm=resumed).load()
    assert_close(update(resumed, 5).state_dict(), straight.state_dict(), atol=0, rtol=0)
    assert_close(resumed._ownership.state_dict(), straight._ownership.state_dict(), atol=0, rtol=0)


def test_a_numpy_learning_rate_loads_weights_only():
    net = layer(1)
    Checkpointer("saved", net=net, adam=torch.optim.Adam(net.parameters(), lr=np.float64(0.5))).save(1)
    assert all(torch.load(path, weights_only=True)["format_version"] == 2 for path in Path("saved/ckpt-1").iterdir())
    adam = torch.optim.Adam(net.parameters())
    Checkpointer("saved", net=net, adam=adam).load()
    assert adam.param_groups[0]["lr"] == 0.5


def test_the_latest_is_by_number_and_prefixes_can_be_ignored():
    for step in (9, 10):
        Checkpointer("saved", net=layer(step)).save(step)
    assert loaded() == (10, 10)
    other = layer(3)
    Checkpointer("saved", net=other).load(9, ignored_parameter_prefixes=["net.weight"])
    assert other.weight[0, 0] == 3
    with pytest.raises(UserError, match="there are 9, 10"):
        Checkpointer("saved", net=other).load(4)
    with pytest.raises(UserError, match=r"weight is \(100, 100\) in the checkpoint and \(2, 2\) here"):
        Checkpointer("saved", net=nn.Linear(2, 2)).load()


def test_sigkill_during_a_save_leaves_the_previous_checkpoint():
    Checkpointer("saved", net=layer(1)).save(1)
    script = """
import os, signal, torch
from alf_lite import Checkpointer
os.fsync = lambda descriptor: os.kill(os.getpid(), signal.SIGKILL)
Checkpointer("saved", net=torch.nn.Linear(100, 100)).save(2)
"""
    assert start_python("-c", script).wait() == -signal.SIGKILL
    assert loaded() == (1, 1)
    Checkpointer("saved", net=layer(2)).save(2)
    assert sorted(os.listdir("saved")) == ["ckpt-1", "ckpt-2"]


def test_a_full_disk_during_a_save_leaves_the_previous_checkpoint():
    Checkpointer("saved", net=layer(1)).save(1)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, limits[1]))
    try:
        with pytest.raises(OSError, match=r"could not write .*ckpt-2"):
            Checkpointer("saved", net=layer(2)).save(2)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (loaded(), os.listdir("saved")) == ((1, 1), ["ckpt-1"])


@pytest.mark.parametrize("damage", [lambda data: data[:1000], lambda data: data[:20_000] + b"oops" + data[20_004:]])
def test_a_damaged_checkpoint_is_named_and_the_one_before_it_used(damage, caplog):
    for step in (1, 2):
        Checkpointer("saved", net=layer(step)).save(step)
    file = Path("saved/ckpt-2/model.pt")
    file.write_bytes(damage(file.read_bytes()))
    with caplog.at_level(logging.WARNING):
        assert loaded() == (1, 1)
    assert "ckpt-2/model.pt is damaged" in caplog.text


def test_a_later_format_is_refused():
    Checkpointer("saved", net=layer(1)).save(1)
    torch.save({"format_version": 99, "state": {}}, "saved/ckpt-1/model.pt")
    with pytest.raises(UserError, match="format version 99"):
        loaded()
