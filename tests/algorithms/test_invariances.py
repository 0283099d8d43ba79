"""What must not change any algorithm's result. Each row of the conformance table is covered."""

import functools

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch.testing import assert_close

from alf_lite import Callback, optimizers
from alf_lite.algorithms.algorithm import engine_of
from alf_lite.environments import create_environment
from alf_lite.ops import tensors
from alf_lite.transformers import ObservationNormalizer, RewardNormalizer
from tests.algorithms.test_conformance import ALGORITHMS, counter_for, those
from tests.building import build, collected, trained, trainer_for, world
from tests.worlds import Steering

TRANSFORMERS = [ObservationNormalizer, RewardNormalizer]


def with_sgd(each):
    """Adam would blow rounding errors up, and would hide a wrong scale."""
    own = {"actor_optimizer": None} if "actor_optimizer" in each.ctor.keywords else {}
    own |= {"use_entropy_reward": True} if "use_entropy_reward" in each.ctor.keywords else {}
    return functools.partial(each.ctor, optimizer=optimizers.SGD(0.01), **own)


def weights_after(each, num_workers=0, **kwargs):
    env = create_environment(Steering, 4, num_workers, {"continuous": "continuous" in each.actions, **kwargs}, seed=0)
    torch.manual_seed(0)
    config = {"unroll_length": 4, "data_transformer_ctor": TRANSFORMERS, **each.config}
    return trained(with_sgd(each), env, 12 if "initial_collect_steps" in config else 2, **config).state_dict()


@those(lambda each: "continuous" in each.actions)
def test_the_units_of_the_action_do_not_matter(each):
    assert_close(weights_after(each, low=0.5, high=0.7), weights_after(each), atol=2e-4, rtol=1e-3)


@those()
def test_the_order_of_keys_does_not_matter(each):
    assert_close(weights_after(each, keys=("time", "drift")), weights_after(each), atol=0, rtol=0)


@pytest.mark.slow
@those()
def test_the_number_of_workers_does_not_matter(each):
    assert_close(weights_after(each, num_workers=2), weights_after(each), atol=0, rtol=0)


@those()
def test_the_same_steps_in_twice_as_many_environments_give_the_same_update(each, monkeypatch):
    def after(copies):
        torch.manual_seed(0)
        env = world("Track", 4, {"action_space": spaces.Box(-1, 1, (2,)) if "continuous" in each.actions else None})
        algorithm = build(with_sgd(each), env, **each.config)
        rows = collected(algorithm, 8, False, bootstrap=True).experience
        batch = tensors.map_tensors(lambda leaf: leaf.repeat_interleave(copies, 1), rows)
        if each is ALGORITHMS["ars"]:
            algorithm._directions = algorithm._directions.repeat_interleave(copies, 0)
        engine_of(algorithm).build()
        with monkeypatch.context() as patch:
            patch.setattr(torch, "randn", lambda shape, **_: torch.full(np.atleast_1d(shape).tolist(), 0.5))
            patch.setattr(torch, "randn_like", lambda like: torch.full_like(like, 0.5))
            engine_of(algorithm).learner.update(
                algorithm.preprocess_experience(batch), () if each is ALGORITHMS["ars"] else None
            )
        return algorithm.state_dict()

    assert_close(after(2), after(1), atol=1e-5, rtol=1e-3)


class Reseeding(Callback):
    """A checkpoint holds no random state, so each iteration gets its own seed."""

    def __init__(self, stop_at):
        self.stop_at = stop_at

    def on_start(self, trainer):
        torch.manual_seed(engine_of(trainer.algorithm).run.iteration)

    def on_iteration(self, trainer):
        self.on_start(trainer)
        if engine_of(trainer.algorithm).run.iteration == self.stop_at:
            trainer.stop()


@those()
def test_stopping_and_resuming_between_episodes_changes_nothing(each):
    def run(folder, stop_at=None):
        config = {"data_transformer_ctor": TRANSFORMERS, "num_checkpoints": 1, **each.config}
        config |= {"unroll_length": 4, "num_iterations": 16, "callbacks": [Reseeding(stop_at)]}
        trainer = trainer_for(lambda: counter_for(each, rewards=(1.0, -2.0)), each.made(), folder, **config)
        trainer.train(show_progress=False)
        return trainer.algorithm.state_dict()

    whole, part = run("whole"), run("parts", stop_at=12)
    assert any(not torch.equal(whole[name], part[name]) for name in whole)
    assert_close(run("parts"), whole, atol=0, rtol=0)
