"""What must not change any algorithm's result, whether it learns from a task, a game, a teacher or recorded steps."""

import functools
import tempfile
from typing import NamedTuple

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch.testing import assert_close

from alf_lite import Callback, DistillationAlgorithm, algorithms, optimizers
from alf_lite.environments import create_environment
from alf_lite.ops import tensors
from alf_lite.training.loop import loop_of
from alf_lite.transformers import ObservationNormalizer, RewardNormalizer
from tests.algorithms.test_conformance import ALGORITHMS, ANY, OFF_POLICY, PPO, Case, briefly, case
from tests.building import build, collected, quickly, trained, trainer_for
from tests.games import InTurns, SideBySide
from tests.worlds import Counter, Steering, Track

TRANSFORMERS = [ObservationNormalizer, RewardNormalizer]


class Subject(NamedTuple):
    """A case, what turns a task into its environment, and whether it needs a run that has been trained on the task."""

    case: Case
    game: object = None
    uses_a_run: bool = False

    @property
    def is_continuous(self):
        return "continuous" in self.case.actions

    def on(self, task, **options):
        """The case for that task, and a function that makes its environments."""
        make, each = functools.partial(task, **options), self.case
        if self.uses_a_run:
            folder = tempfile.mkdtemp(dir=".")
            plain = {"PPOAlgorithm.optimizer": optimizers.SGD(0.1)}
            quickly(env=make, root_dir=folder, save_trajectories=True, num_iterations=1, params=plain)
            if each.ctor.func is DistillationAlgorithm:
                each = each._replace(ctor=functools.partial(each.ctor, teacher=folder))
            else:
                each = each._replace(config={**each.config, "demonstrations": f"{folder}/trajectories"})
        kind = functools.partial(self.game, make) if self.game else make
        return each, lambda count=4, workers=0: create_environment(kind, count, workers, seed=0)


SUBJECTS = {name: Subject(each) for name, each in ALGORITHMS.items()} | {
    "bc": Subject(case(algorithms.BehaviorCloningAlgorithm, ANY, {**OFF_POLICY, "demonstration_share": 1}), None, True),
    "distillation": Subject(case(DistillationAlgorithm, ANY, teacher_share=0.5), None, True),
    "multi_agent": Subject(case(algorithms.MultiAgentAlgorithm, ANY, policies=PPO), SideBySide),
    "self_play": Subject(
        case(algorithms.SelfPlayAlgorithm, ANY, {"mini_batch_size": 99}, policy_ctor=PPO, snapshot_interval=1), InTurns
    ),
}


def those(condition=lambda subject: True):
    return pytest.mark.parametrize(
        "subject", [pytest.param(each, id=name) for name, each in SUBJECTS.items() if condition(each)]
    )


def with_sgd(each):
    """Adam would blow rounding errors up, and would hide a wrong scale."""
    own = {"actor_optimizer": None} if "actor_optimizer" in each.ctor.keywords else {}
    own |= {"use_entropy_reward": True} if "use_entropy_reward" in each.ctor.keywords else {}
    return functools.partial(each.ctor, optimizer=optimizers.SGD(0.01), **own)


def weights_after(subject, workers=0, **options):
    each, make_env = subject.on(Steering, continuous=subject.is_continuous, **options)
    env, config = make_env(4, workers), {"unroll_length": 4, "data_transformer_ctor": TRANSFORMERS, **briefly(each)}
    torch.manual_seed(0)
    return trained(with_sgd(each), env, 6 if config["initial_collect_steps"] else 2, **config).state_dict()


@those()
def test_equal_seeds_give_equal_weights_whatever_the_order_of_keys_and_the_units_of_the_action(subject):
    usual = weights_after(subject)
    assert_close(weights_after(subject, keys=("time", "drift")), usual, atol=0, rtol=0)
    if subject.is_continuous:
        assert_close(weights_after(subject, low=0.5, high=0.7), usual, atol=2e-4, rtol=1e-3)


@pytest.mark.slow
@those()
def test_the_number_of_workers_does_not_matter(subject):
    assert_close(weights_after(subject, workers=2), weights_after(subject), atol=0, rtol=0)


@those()
def test_the_same_steps_in_twice_as_many_environments_give_the_same_update(subject, monkeypatch):
    each, make_env = subject.on(Track, action_space=spaces.Box(-1, 1, (2,)) if subject.is_continuous else None)

    def after(copies):
        torch.manual_seed(0)
        algorithm = build(with_sgd(each), make_env(), **each.config)
        unroll = collected(algorithm, 8, False, bootstrap=not subject.game)
        raw, batch = tensors.map_tensors(lambda leaf: leaf.repeat_interleave(copies, 1), unroll[:2])
        if each is ALGORITHMS["ars"]:
            algorithm._directions = algorithm._directions.repeat_interleave(copies, 0)
        loop_of(algorithm).build()
        before = tensors.map_tensors(torch.clone, list(algorithm.parameters()))
        with monkeypatch.context() as patch:
            patch.setattr(torch, "randn", lambda shape, **_: torch.full(np.atleast_1d(shape).tolist(), 0.5))
            patch.setattr(torch, "randn_like", lambda like: torch.full_like(like, 0.5))
            if subject.game:
                algorithm.train_on(unroll._replace(raw=raw, experience=batch))
            else:
                info = () if each is ALGORITHMS["ars"] else None
                loop_of(algorithm).learner.learn(algorithm.preprocess_experience(batch), info)
        assert not all(map(torch.equal, before, algorithm.parameters()))
        # Self-play's ratings count games, and its counts hold a random draw.
        return {
            name: value for name, value in algorithm.state_dict().items() if not name.startswith(("rating", "counts"))
        }

    assert_close(after(2), after(1), atol=1e-5, rtol=1e-3)


class Reseeding(Callback):
    """A checkpoint holds no random state, so each iteration gets its own seed."""

    def __init__(self, stop_at):
        self.stop_at = stop_at

    def on_start(self, trainer):
        torch.manual_seed(loop_of(trainer.algorithm).run.iteration)

    def on_iteration(self, trainer):
        self.on_start(trainer)
        if loop_of(trainer.algorithm).run.iteration == self.stop_at:
            trainer.stop()


@those()
def test_stopping_and_resuming_between_episodes_changes_nothing(subject):
    action_space = None if "discrete" in subject.case.actions else spaces.Box(-1, 1, (1,))
    each, make_env = subject.on(Counter, action_space=action_space, rewards=(1.0, -2.0))

    def run(folder, stop_at=None):
        config = {"data_transformer_ctor": TRANSFORMERS, "num_checkpoints": 1, **briefly(each)}
        config |= {"unroll_length": 4, "num_iterations": 5, "callbacks": [Reseeding(stop_at)]}
        trainer = trainer_for(make_env, each.made(), folder, **config)
        trainer.train(show_progress=False)
        return trainer.algorithm.state_dict()

    whole, part = run("whole"), run("parts", stop_at=3)
    assert any(not torch.equal(whole[name], part[name]) for name in whole)
    # The early statistics are fitted as a whole, and after a resume step by step. Only float64 shows that.
    assert_close(run("parts"), whole, atol=0, rtol=1e-12)
