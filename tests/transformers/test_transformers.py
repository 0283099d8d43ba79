import functools

import pytest
import torch
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from alf_lite import TensorSpec, transformers
from alf_lite.algorithms import PPOAlgorithm
from alf_lite.context import Run
from alf_lite.environments import MirrorMap
from alf_lite.ops.sequences import select_rows
from alf_lite.replay import ReplayBuffer
from alf_lite.training.loop import loop_of
from tests.building import REPLAY, OffPolicySpy, Spy, build, rows_of, trained, with_adam, world


def live_stacks(stacker, rows):
    state, stacks = tuple(spec.zeros((1,)) for spec in stacker.state_spec), []
    for row in range(len(rows.reward)):
        step, state = stacker.transform_timestep(select_rows(rows, row).time_step(), state)
        stacks.append(step.observation[0].tolist())
    return stacks


def test_no_stack_mixes_episodes():
    stacks = live_stacks(transformers.FrameStacker(TensorSpec((1,)), 3), rows_of([0, 1, 2] * 2, [1, 2, 3, 11, 12, 13]))
    assert stacks == [[1, 1, 1], [1, 1, 2], [1, 2, 3], [11, 11, 11], [11, 11, 12], [11, 12, 13]]


@given(
    st.lists(st.integers(1, 6), min_size=2, max_size=6),
    st.integers(1, 4),
    st.integers(6, 12),
    st.sampled_from([None, 0.5]),
)
def test_replayed_stacks_equal_live_ones_also_after_the_ring_wraps(lengths, size, capacity, exponent):
    rows = rows_of([kind for length in lengths for kind in [0, *[1] * (length - 1), 2]])
    stacker = transformers.FrameStacker(TensorSpec((1,)), size)
    buffer, live = ReplayBuffer(1, capacity, 2, stacker.history_length, "cpu", exponent), live_stacks(stacker, rows)
    for row in range(len(live)):
        buffer.add(select_rows(rows, slice(row, row + 1)))
        if buffer.starts:
            stacks = stacker.transform_experience(buffer.sample(20)).observation[stacker.history_length :]
            assert all(stack == live[int(stack[-1])] for stack in stacks.flatten(0, 1).tolist())
            assert (stacks[1, :, -1] == stacks[0, :, -1] + 1).all()


def test_bytes_normalised_then_stacked_reach_the_network_as_floats_and_stay_bytes_in_replay():
    env = world("Echo", 2, {"space": spaces.Box(0, 255, (2,), "uint8")})
    chain = [transformers.ObservationNormalizer, transformers.FrameStacker]
    spy = trained(OffPolicySpy, env, 3, data_transformer_ctor=chain, **REPLAY)
    seen = spy.batches[-1].observation
    assert (seen.dtype, seen.shape[-1], spy.unroll(1).observation.dtype) == (torch.float32, 8, torch.float32)
    assert seen.min() < 0 < seen.max() <= 5
    assert loop_of(spy).source.shards.buffer.stored.observation.dtype == torch.uint8


def test_running_moments_equal_those_of_all_the_data():
    moments, data = transformers.RunningMoments((2,)), 1000 + torch.randn(50, 2).double()
    for part in data.split([1, 9, 40]):
        moments.update(part)
    assert_close((moments.variance, moments.mean), torch.var_mean(data, 0, correction=0))


@pytest.mark.parametrize(("ctor", "config"), [(Spy, {}), (OffPolicySpy, {}), (OffPolicySpy, REPLAY)])
def test_statistics_see_each_step_once_in_every_kind_of_training(ctor, config):
    spy = trained(
        ctor, world("Counter"), 4, unroll_length=3, data_transformer_ctor=transformers.ObservationNormalizer, **config
    )
    (moments,) = spy.data_transformer.stages[0].moments
    assert (moments.count.item(), moments.mean.item()) == (12, pytest.approx(1.5))


def test_ppo_trains_on_exactly_what_its_rollout_saw():
    ratios = []

    class Checked(PPOAlgorithm):
        def calc_loss(self, experience, train_info):
            ratios.append(train_info.action_distribution.log_prob(experience.action) - experience.rollout_info.log_prob)
            return super().calc_loss(experience, train_info)

    env = world("Counter", 2, {"length": 50, "step": 100.0})
    trained(with_adam(Checked, lr=0.0), env, 3, data_transformer_ctor=transformers.ObservationNormalizer)
    assert torch.cat(ratios).abs().max() < 1e-5


def test_mirrored_statistics_are_symmetric():
    env = world("Counter")
    env.mirror_map = MirrorMap([0], [-1], [0, 1])
    with Run(env=env).active():
        normalizer = transformers.ObservationNormalizer(TensorSpec((1,)), mirror=True)
    normalizer.observe(rows_of([0, 1], [3, 3]))
    assert (normalizer.moments[0].mean.item(), normalizer.moments[0].variance.item()) == (0, 9)


def test_rewards_are_normalised_by_the_deviation_of_their_discounted_sum():
    normalizer = transformers.RewardNormalizer(gamma=0.5)
    normalizer.observe(rows_of([0, 1], rewards=[0.0, 4.0]))
    normalizer.observe(rows_of([2, 0], rewards=[4.0, 0.0]))
    deviation = torch.tensor([0.0, 4.0, 6.0, 0.0]).std(correction=0)
    assert_close(normalizer.transform(rows_of([1], rewards=[3.0])).reward[0, 0], 3 / deviation)


def test_training_sees_transformed_rewards_and_metrics_raw_ones():
    chain = [
        functools.partial(transformers.RewardScaling, scale=10.0),
        functools.partial(transformers.RewardClipping, minmax=(0, 7)),
    ]
    spy = trained(Spy, world("Counter"), 1, data_transformer_ctor=chain)
    assert spy.batches[0].reward.max() == 7
    assert spy.get_step_metrics()[0].result() == 3


def test_images_are_scaled_to_the_given_range():
    scaler = transformers.ImageScaleTransformer(TensorSpec((2,), "uint8"))
    assert scaler.transform(
        rows_of([0])._replace(observation=torch.tensor([0, 255], dtype=torch.uint8))
    ).observation.tolist() == pytest.approx([-1, 1])


def test_the_previous_action_and_reward_can_be_inputs():
    rows = build(Spy, world("Counter"), data_transformer_ctor=transformers.PreviousStepInputs).unroll(4)
    assert rows.observation["prev_action"][1:].equal(rows.action[:-1])
    assert rows.observation["prev_reward"].flatten().tolist() == [0, 1, 1, 1]
