import pytest
import torch

from tests.algorithms.by_hand import NOISE


@pytest.fixture
def fixed_noise(monkeypatch):
    def fix():
        monkeypatch.setattr(torch, "randn", lambda shape, **_: NOISE.expand(shape))
        monkeypatch.setattr(torch, "randn_like", lambda like: NOISE.expand_as(like))

    return fix
