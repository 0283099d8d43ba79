"""An id, a class, a function, an instance or a vector environment: what trains is the environment that was given."""

import functools
import random
import threading

import gin
import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.wrappers import NormalizeObservation, NormalizeReward
from gymnasium.wrappers import vector as vector_wrappers
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

import alf_lite
from alf_lite import TrainerConfig, UserError
from alf_lite.environments import create_environment
from alf_lite.environments.create import make_environment
from tests.building import quickly
from tests.environments.test_adapter import steps_of


class Walk(gym.Env):
    observation_space, action_space = spaces.Box(-np.inf, np.inf, (1,)), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place = self.np_random.normal()
        return np.float32([self.place]), {}

    def step(self, action):
        self.place += self.np_random.normal() + action - 0.5
        return np.float32([self.place]), self.place, abs(self.place) > 2, False, {}


def make_walk():
    return Walk()


gym.register("Walk-v0", Walk)


def names_of_walk(count):
    named = ["Walk-v0", "Walk", f"{__name__}:Walk-v0", f"{__name__}:make_walk"]
    return [*named, Walk, make_walk, Walk(), gym.make("Walk-v0"), gym.vector.SyncVectorEnv([Walk] * count)]


@settings(max_examples=8, deadline=None, derandomize=True, database=None)
@given(st.integers(0, 2**31 - 1), st.integers(1, 5))
def test_every_way_to_name_it_gives_the_same_steps(seed, count):
    first, *others = (steps_of(create_environment(each, count, seed=seed), 12) for each in names_of_walk(count))
    assert_close(others, [first] * len(others), rtol=0, atol=0)


@pytest.mark.slow
def test_every_way_to_name_it_trains_the_same_weights():
    options = {"params": {"create_environment.num_parallel_environments": 2}, "compile": False, "num_iterations": 1}
    first, *others = (
        quickly("a2c", each, root_dir=f"run{index}", **options).algorithm.state_dict()
        for index, each in enumerate(names_of_walk(2))
    )
    assert_close(others, [first] * len(others), rtol=0, atol=0)


@pytest.mark.parametrize("limit", [0, 2, 6])
def test_max_episode_steps_takes_the_place_of_the_limit_however_it_is_named(limit):
    def make():
        return gym.make("Pendulum-v1", max_episode_steps=4)

    for name in (make, make()):
        ends = steps_of(create_environment(name, max_episode_steps=limit), 6).is_last()
        assert ends.nonzero()[:1, 0].tolist() == [limit] * bool(limit)


class OwnGenerators(Walk):
    observation_space = spaces.Box(0, 1, (4,))

    def __init__(self):
        self.parts = {"new": np.random.default_rng(), "old": np.random.RandomState(), "python": random.Random()}
        self.torchs = torch.Generator()

    def reset(self, *, seed=None, options=None):
        draws = [each.random() for each in self.parts.values()]
        return np.float32([*draws, torch.rand((), generator=self.torchs)]), {}

    def step(self, action):
        return np.zeros(4, np.float32), 0.0, True, False, {}


def test_copies_of_an_instance_draw_their_own_episodes_which_the_seed_fixes():
    first, again = (steps_of(create_environment(OwnGenerators(), 16, seed=0), 15) for _ in range(2))
    assert [len(each.unique()) for each in first.observation[first.is_first()].T] == [128] * 4
    assert_close(first, again)


@pytest.mark.slow
def test_workers_do_not_repeat_a_generator_that_a_function_holds():
    generator = np.random.default_rng()

    def make():
        return gym.wrappers.TransformObservation(gym.make("CartPole-v1"), lambda _: generator.random(4), None)

    assert len(steps_of(create_environment(make, 2, 2), 1).observation.unique()) == 16


def test_an_instance_that_cannot_be_copied_is_refused_unless_one_is_enough():
    env = Walk()
    env.lock = threading.Lock()
    with pytest.raises(UserError, match=r"cannot be copied.*num_parallel_environments = 1"):
        create_environment(env, 2)
    assert create_environment(env, 1).get_attr("lock") == [env.lock]


def test_an_instance_whose_copies_would_share_one_physics_server_is_refused():
    import pybullet
    from pybullet_utils.bullet_client import BulletClient

    env = Walk()
    env.client = BulletClient(pybullet.DIRECT)
    with pytest.raises(UserError, match="share one BulletClient"):
        create_environment(env, 2)


@pytest.mark.parametrize(
    "given", [Walk, make_walk, functools.partial(create_environment, "Walk-v0", 3, max_episode_steps=2)]
)
def test_environment_ctor_and_env_name_make_the_same_batch(given):
    gin.bind_parameter("create_environment.num_parallel_environments", 3)
    as_ctor = steps_of(make_environment(TrainerConfig(None, environment_ctor=given), seed=1), 6)
    gin.bind_parameter("create_environment.env_name", given)
    assert_close(steps_of(make_environment(TrainerConfig(None), seed=1), 6), as_ctor, rtol=0, atol=0)
    assert make_environment(TrainerConfig(None, environment_ctor=given), batch_size=2).batch_size == 2


def test_a_function_that_returns_one_instance_again_is_refused():
    env = Walk()
    with pytest.raises(UserError, match="same environment twice"):
        create_environment(lambda: env, 2)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_mujoco_instance_keeps_its_changed_gravity(workers):
    moon = gym.make("InvertedPendulum-v5")
    moon.unwrapped.model.opt.gravity[2] = -1.62
    env = create_environment(moon, 2, workers)
    env.reset()
    models, renderers = env.get_attr("model"), env.get_attr("mujoco_renderer")
    assert [each.opt.gravity[2] for each in [*models, renderers[0].model]] == [-1.62] * 3
    assert models[0] is not models[1] is not moon.unwrapped.model
    env.close()


def test_a_pettingzoo_instance_keeps_its_changes_beside_what_cannot_be_copied():
    from mpe2 import simple_spread_v4

    game = simple_spread_v4.parallel_env()
    game.unwrapped.max_cycles = 2
    assert steps_of(create_environment(game, 2), 2).is_last()[:, 0].tolist() == [False, False, True]


def vector_of(make, kind=gym.vector.SyncVectorEnv):
    return kind([make] * 2)


@pytest.mark.parametrize(
    ("make", "wrappers", "remedy"),
    [
        (lambda: Walk, [NormalizeObservation], "ObservationNormalizer"),
        (lambda: Walk, [NormalizeReward, gym.wrappers.FlattenObservation], "RewardNormalizer"),
        (lambda: NormalizeObservation(Walk()), [], "ObservationNormalizer"),
        (lambda: lambda: NormalizeObservation(Walk()), [], "ObservationNormalizer"),
        (lambda: vector_wrappers.NormalizeObservation(vector_of(Walk)), [], "ObservationNormalizer"),
        (lambda: vector_wrappers.NormalizeReward(vector_of(Walk)), [], "RewardNormalizer"),
        (lambda: vector_of(lambda: NormalizeObservation(Walk())), [], "ObservationNormalizer"),
    ],
)
def test_running_statistics_that_would_not_go_with_the_policy_are_refused(make, wrappers, remedy):
    with pytest.raises(UserError, match=remedy):
        quickly(env=make(), params={"create_environment.gym_env_wrappers": wrappers})


def test_frozen_statistics_pass_and_an_older_run_goes_on_as_it_did():
    frozen = NormalizeObservation(Walk())
    frozen.update_running_mean = False
    assert create_environment(frozen).reset().is_first()
    quickly(env=Walk, params={"create_environment.gym_env_wrappers": [NormalizeObservation]}, model_version=2)
    assert alf_lite.train(None, root_dir="run", num_iterations=3)(np.zeros(1)) in (0, 1)


@pytest.mark.slow
def test_stable_baselines_normalised_batch_is_refused_with_the_remedy():
    batches = pytest.importorskip("stable_baselines3.common.vec_env")
    with pytest.raises(UserError, match="ObservationNormalizer"):
        create_environment(batches.VecNormalize(batches.DummyVecEnv([Walk])))


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("../envs:Task", "not a path"),
        (".envs:Task", "not a path"),
        ("envs.py:Task", "not a path"),
        ("/home/envs:Task", "not a path"),
        (f"{__name__}:Walkk", "neither defines nor registers 'Walkk'. Did you mean 'Walk'"),
    ],
)
def test_a_name_that_finds_nothing_gets_one_true_line(name, message):
    with pytest.raises(UserError, match=message):
        create_environment(name)
