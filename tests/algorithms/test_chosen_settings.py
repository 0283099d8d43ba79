"""An algorithm says what it has worked out for the parameters that were left to it."""

import pytest

from alf_lite import algorithms
from tests.building import REPLAY, build, with_adam, world

AUTO = {"gamma": "auto", "td_lambda": 0.5, "entropy_regularization": "auto", "normalize_advantages": "discrete"}


@pytest.mark.parametrize(
    ("ctor", "config", "chosen"),
    [
        (with_adam(algorithms.PPOAlgorithm), {}, {}),
        (
            with_adam(algorithms.PPOAlgorithm, **AUTO),
            {},
            {"gamma": 0.99, "entropy_regularization": 0.0, "normalize_advantages": False},
        ),
        (with_adam(algorithms.SacAlgorithm), REPLAY, {"target_entropy": -1}),
        (with_adam(algorithms.SacAlgorithm, target_entropy=0.5), REPLAY, {}),
    ],
)
def test_only_what_was_left_to_it_is_listed(ctor, config, chosen):
    assert build(ctor, world("Aim", 2), **config).chosen_settings == chosen
