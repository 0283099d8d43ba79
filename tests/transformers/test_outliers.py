"""The normalisers have no unit of their own, from the first step on, and one wild reading does not spoil them."""

import functools

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from alf_lite import BoundedTensorSpec, Collectors, Experience, TensorSpec, TrainerConfig, UserError, transformers
from alf_lite.context import Run
from alf_lite.environments import create_environment
from alf_lite.ops.sequences import select_rows
from alf_lite.training.evaluation import run_episodes
from alf_lite.transformers import ImageScaleTransformer, ObservationNormalizer, RewardNormalizer
from tests.building import REPLAY, OffPolicySpy, Spy, build, quickly, rows_of, trained, world

SPEC = TensorSpec((2,))


def steps(length=300, width=2):
    """Episodes of 20 steps. The first entry of an observation is noise, and the second a rare flag."""
    generator = torch.Generator().manual_seed(0)
    noise, chance, reward = torch.rand(3, length, width, generator=generator)
    step_type = (torch.arange(length) % 20 > 0).int()[:, None].expand(-1, width)
    return Experience(step_type, reward, torch.ones(length, width), torch.stack([noise, 1.0 * (chance < 0.05)], -1))


def fitted(rows, unroll_length, dtype=torch.float32):
    chain = transformers.SequentialDataTransformer([ObservationNormalizer, RewardNormalizer], TensorSpec((2,), dtype))
    for start in range(0, len(rows.reward), unroll_length):
        chain.observe(select_rows(rows, slice(start, start + unroll_length)))
    return chain


def deviations(chain):
    return torch.cat([chain.stages[0].moments[0].deviation, chain.stages[1].moments.deviation[None]])


@settings(max_examples=20)
@given(st.integers(-12, 12), st.floats(-1e3, 1e3), st.sampled_from([40, 100]))
def test_steps_are_normalised_alike_in_any_unit(exponent, shift, unroll_length):
    usual, unit = steps(100), 10.0**exponent
    other = usual._replace(observation=(usual.observation + shift) * unit, reward=usual.reward * unit)
    seen = [fitted(rows, unroll_length).transform_experience(rows) for rows in (usual, other)]
    assert_close(seen[1].observation, seen[0].observation, atol=2e-3, rtol=0)
    assert_close(seen[1].reward, seen[0].reward)


@pytest.mark.parametrize("dtype", [torch.int64, torch.float64])
def test_wide_numbers_keep_their_digits_beside_a_large_offset(dtype):
    usual = steps()._replace(observation=(steps().observation * 100).round())
    other = usual._replace(observation=usual.observation.to(dtype) + 10**12)
    seen = [fitted(rows, 300, rows.observation.dtype).transform_experience(rows) for rows in (usual, other)]
    assert_close(seen[1].observation, seen[0].observation, atol=1e-4, rtol=0)


@pytest.mark.parametrize("unroll_length", [1, 8, 300])
@pytest.mark.parametrize(("row", "size"), [(0, 1e9), (1, -1e30), (63, 1e5), (150, 1e9)])
def test_one_wild_step_of_every_environment_leaves_the_statistics_as_they_were(unroll_length, row, size):
    rows = steps()
    rows.observation[row], rows.reward[row] = size, size
    assert_close(deviations(fitted(rows, unroll_length)), deviations(fitted(steps(), 300)), rtol=0.1, atol=0)


@pytest.mark.parametrize("wild", [10, 100, 170])
def test_a_wild_reading_is_told_from_a_rare_one_where_all_were_zero(wild):
    rows = steps(400, 1)
    rows = rows._replace(reward=torch.zeros(400, 1), observation=torch.zeros(400, 1, 2))
    for row, size in {150: 1, 200: 1, 300: 1, wild: 1e9}.items():
        rows.observation[row], rows.reward[row] = size, size
    found = deviations(fitted(rows, 4))
    assert found.min() > 0.05 and found.max() < 1


def test_a_large_reward_that_keeps_coming_counts_in_full():
    rows = steps(2000)._replace(reward=steps(2000).reward * 1e-3)
    rows.reward[119::100] = 100
    with Run(TrainerConfig(None, model_version=2)).active(stays=False):
        exact = fitted(rows, 100)
    assert_close(deviations(fitted(rows, 100)), deviations(exact), rtol=0.4, atol=0)


@pytest.mark.parametrize("unroll_length", [1, 300])
def test_ordinary_readings_have_their_exact_moments(unroll_length):
    rows = steps(1100)
    moments = fitted(rows, unroll_length).stages[0].moments[0]
    assert 0.99 * 2200 < moments.count <= 2200
    wanted = torch.var_mean(rows.observation.flatten(0, 1)[: int(moments.count)].double(), 0, correction=0)
    assert_close((moments.variance, moments.mean), wanted)


def test_the_first_unroll_is_normalised_too_and_each_step_counts_once():
    chain = [ObservationNormalizer, RewardNormalizer]
    spies = [
        trained(Spy, world("Counter", 2, {"step": unit, "rewards": [unit]}), 1, data_transformer_ctor=chain)
        for unit in (1.0, 1e-8)
    ]
    usual, small = (spy.batches[0] for spy in spies)
    assert_close((small.observation, small.reward), (usual.observation, usual.reward))
    assert usual.observation.std() > 0.5 and spies[0].data_transformer.stages[0].moments[0].count == 16


def test_a_batch_that_comes_before_any_step_was_seen_is_normalised_too():
    rows = steps()._replace(observation=steps().observation * 1e8)
    assert ObservationNormalizer(SPEC).transform_experience(rows).observation[..., 0].std() == pytest.approx(1, 0.01)


def test_loaded_statistics_are_kept_and_evaluation_sets_none():
    normalizer, trained_one = ObservationNormalizer(SPEC), fitted(steps(), 300).stages[0]
    step = select_rows(steps(), 0).time_step()
    normalizer.eval().transform_timestep(step, ())
    assert not normalizer.moments[0].mean.any()
    normalizer.train().load_state_dict(trained_one.state_dict())
    assert normalizer.transform_timestep(step, ())[0].observation.equal(trained_one.transform(step).observation)
    normalizer.observe(steps(300))
    assert normalizer.moments[0].count == 1200


def test_without_clipping_a_constant_that_changes_stays_finite():
    normalizer = ObservationNormalizer(TensorSpec((1,)), clipping=0)
    normalizer.observe(rows_of([0, 1], [0, 0]))
    assert normalizer.transform(rows_of([0], [3])).observation.item() == pytest.approx(0)


@pytest.mark.parametrize(
    ("space", "version", "is_number"),
    [
        (spaces.Box(0, 4000, (2,), np.int64), 3, True),
        (spaces.Dict(a=spaces.Tuple([spaces.Box(-20, 20, (), np.int8)])), 3, True),
        (spaces.Box(0, 4000, (2,), np.int64), 2, False),
        (spaces.Box(0, 15, (2,), np.int64), 3, False),
        (spaces.MultiDiscrete([4000, 4000]), 3, False),
        (spaces.Discrete(4000), 3, False),
    ],
)
def test_a_box_of_many_integers_holds_numbers_and_other_integers_are_categories(space, version, is_number):
    previous = functools.partial(transformers.PreviousStepInputs, action=False, reward=False)
    chain = [previous, transformers.FrameStacker, ObservationNormalizer]
    env = world("Echo", 1, {"space": space})
    spy = build(OffPolicySpy, env, data_transformer_ctor=chain, model_version=version, **REPLAY)
    assert bool(spy.data_transformer.stages[2].specs) == is_number


def test_a_float_image_is_scaled_by_its_own_bounds():
    spec = {"unit": BoundedTensorSpec((2,), "float32", 0, 1), "open": SPEC}
    rows = rows_of([0])._replace(observation=dict.fromkeys(spec, torch.tensor([0.0, 1.0])))
    assert ImageScaleTransformer(spec, fields=["unit"]).transform(rows).observation["unit"].tolist() == [-1, 1]
    with pytest.raises(UserError, match="no range to scale by"):
        ImageScaleTransformer(spec, fields=["open"])


def test_the_previous_action_does_not_replace_a_key_of_its_name():
    Run(env=world("Counter"))
    with pytest.raises(UserError, match=r"PreviousStepInputs\.action = False"):
        transformers.PreviousStepInputs({"prev_action": SPEC})


class Larger(gym.Env):
    """Pays for picking the larger of two counts."""

    action_space = spaces.Discrete(2)

    def __init__(self, high):
        self.observation_space = spaces.Box(0, high, (2,), np.int64)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.counts = self.np_random.integers(4001, size=2)
        return self.counts, {}

    def step(self, action):
        return self.counts, float(action == self.counts.argmax()), True, False, {}


LOCAL = {"create_environment.num_workers": 0}
WHOLE = {"num_iterations": 0, "unroll_length": 128, "compile": False, "show_progress": False}


@pytest.mark.slow
@pytest.mark.parametrize("high", [4000, 2**63 - 1])
def test_ppo_picks_the_larger_of_two_counts(high):
    policy = quickly("ppo", functools.partial(Larger, high), params=LOCAL, num_env_steps=3000, **WHOLE)
    counts = np.random.default_rng(0).integers(4001, size=(1000, 2))
    assert (policy(counts) == counts.argmax(1)).mean() > 0.95


class Glitching(gym.Wrapper):
    """CartPole, whose observation or reward is 1e9 in the step of that number. Step 0 is the first reset."""

    def __init__(self, part, at):
        super().__init__(gym.make("CartPole-v1"))
        self.part, self.at = part, at

    def reset(self, **kwargs):
        return self._spoiled(self.env.reset(**kwargs))

    def step(self, action):
        return self._spoiled(self.env.step(action))

    def _spoiled(self, result):
        result, self.at = list(result), self.at - 1
        if self.at == -1:
            result[self.part] = result[self.part] * 0 + 1e9
        return tuple(result)


@pytest.mark.slow
@pytest.mark.parametrize(("part", "at", "count"), [(0, 300, 0), (1, 301, 0), (0, 0, 2)])
def test_ppo_balances_the_pole_despite_a_reading_of_a_billion(part, at, count):
    params = {**LOCAL, "create_environment.num_parallel_environments": 16 // (count or 1)}
    collectors = Collectors(count, synchronous=True) if count else None
    env, clean = functools.partial(Glitching, part, at), create_environment("CartPole-v1", 4, num_workers=0, seed=0)
    policy = quickly("ppo", env, params=params, num_env_steps=16_000, collectors=collectors, **WHOLE)
    assert np.mean([each.total_reward for each in run_episodes(clean, policy.algorithm, 0.0, 4)]) > 190
