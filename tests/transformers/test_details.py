"""Which fields a transformer takes, where it clips, and what each stage of a chain learns from."""

import functools

import pytest
import torch

from alf_lite import BoundedTensorSpec, TensorSpec, TimeStep, TrainerConfig, UserError, transformers
from alf_lite.context import Run
from alf_lite.replay import Hindsight
from alf_lite.transformers import FrameStacker, ObservationNormalizer, RewardNormalizer, RewardScaling
from tests.building import rows_of, world

ONE = TensorSpec((1,))
SPEC = {"a": {"x": ONE}, "ab": ONE, "b": ONE, "choice": BoundedTensorSpec((1,), "int64", 0, 99), "action_mask": ONE}


@pytest.mark.parametrize(("fields", "changed"), [(None, [0, 1, 3]), (["a"], [0]), (["a", "b"], [0, 3])])
def test_fields_choose_leaves_and_the_default_leaves_masks_and_choices_alone(fields, changed):
    assert list(ObservationNormalizer(SPEC, fields).specs) == changed


def test_a_field_that_is_not_there_is_named():
    with pytest.raises(UserError, match="no field 'c'"):
        FrameStacker(SPEC, fields=["c"])


def test_normalised_values_are_clipped_unless_that_is_off():
    step = TimeStep(reward=torch.tensor([-30.0, 3.0]), observation=torch.tensor([[-30.0], [3.0]]))
    seen = [
        ObservationNormalizer(ONE, clipping=limit).transform(step).observation.flatten().tolist() for limit in (5, 0)
    ]
    assert seen == [[-5, 3], [-30, 3]] and RewardNormalizer().transform(step).reward.tolist() == [-10, 3]


def test_a_constant_observation_normalises_to_zero():
    moments = transformers.RunningMoments((1,))
    moments.update(torch.ones(3, 1))
    assert moments.normalize(torch.tensor([1.0, 1.5])).tolist() == pytest.approx([0, 5000])


@pytest.mark.parametrize(("rewards", "scaled"), [([0.0, 0.0], 1.0), ([0.0, 0.25], 2.0)])
def test_a_reward_is_its_sign_until_one_has_been_seen(rewards, scaled):
    normalizer = RewardNormalizer()
    normalizer.observe(rows_of([1, 1], rewards=rewards))
    assert normalizer.transform(TimeStep(reward=torch.tensor(0.25))).reward.item() == pytest.approx(scaled)


def test_an_absent_agents_returns_stay_out_of_the_statistics():
    normalizer = RewardNormalizer(gamma=0.5)
    normalizer.observe(rows_of([0, 1, 1], rewards=[2.0, 2.0, 9.0])._replace(env_id=torch.tensor([[0], [0], [-1]])))
    assert normalizer.moments.mean == 2.5


@pytest.mark.parametrize("last", [[], [RewardScaling]])
def test_each_stage_observes_what_the_ones_before_it_give(last):
    doubling = functools.partial(RewardScaling, scale=2.0)
    chain = transformers.SequentialDataTransformer([doubling, doubling, RewardNormalizer, *last], ONE)
    chain.observe(rows_of([0], rewards=[1.0]))
    assert chain.stages[2].moments.mean == 4


def test_hindsight_leaves_a_normaliser_without_its_goals_alone():
    Run(TrainerConfig(None, hindsight=Hindsight()))
    normalizer, rows = ObservationNormalizer({"other": ONE}), rows_of([0, 1])
    normalizer.observe(rows._replace(observation={"other": rows.observation}))
    assert normalizer.moments[0].count == 2


def test_previous_steps_join_a_dict_as_they_are_asked_for():
    Run(env=world("Counter"))
    assert transformers.PreviousStepInputs({"a": ONE}, action=False).transformed_observation_spec.keys() == {
        "a",
        "prev_reward",
    }


def test_a_stacker_has_a_model_version_only_where_that_changes_it():
    image = BoundedTensorSpec((8, 8, 3), "uint8", 0, 255)
    assert [getattr(FrameStacker(spec), "model_version", None) for spec in (ONE, (ONE, image))] == [None, 3]


def test_weights_for_a_vector_reward_are_not_spread_over_the_environments():
    scaling, step = RewardScaling(scale=[1.0, 2.0]), TimeStep(torch.ones(2), torch.ones(2, 2))
    assert scaling.transform(step).reward.tolist() == [[1, 2], [1, 2]]
    with pytest.raises(UserError, match=r"2 weights, but a reward has the shape \(\)"):
        scaling.transform(step._replace(reward=torch.ones(2)))


def test_moments_leave_out_what_is_not_present_even_if_that_is_everything():
    moments, values = transformers.RunningMoments(()), torch.tensor([3.0, 50.0])
    moments.update(values, torch.tensor([False, False]))
    assert (moments.mean, moments.variance) == (0, 1)
    moments.update(values, torch.tensor([True, False]))
    assert (moments.mean, moments.variance) == (3, 0)
    moments.update(torch.tensor([5.0, 9.0, 7.0]), torch.tensor([True, False, True]))
    assert (moments.mean.item(), moments.variance.item()) == pytest.approx((5, 8 / 3))


def test_the_previous_reward_can_be_left_out():
    with Run(env=world("Bandit")).active():
        assert transformers.PreviousStepInputs(ONE, reward=False).transformed_observation_spec.keys() == {
            "observation",
            "prev_action",
        }


def test_a_dict_observation_is_normalised_without_hindsight():
    normalizer, rows = ObservationNormalizer({"x": ONE}), rows_of([0, 1], [2, 4])
    normalizer.observe(rows._replace(observation={"x": rows.observation}))
    assert normalizer.moments[0].mean == 3


@pytest.mark.parametrize(
    ("version", "frame", "stack"),
    [
        (2, (), (3,)),
        (1, (6, 5), (18, 5)),
        (2, (6, 5), (3, 6, 5)),
        (1, (8, 8, 2), (24, 8, 2)),
        (2, (8, 8, 2), (8, 8, 6)),
        (2, (5, 7, 2), (6, 5, 7)),
    ],
)
def test_images_stack_as_channels_that_a_network_can_find(version, frame, stack):
    with Run(TrainerConfig(None, model_version=version)).active():
        stacker = FrameStacker(TensorSpec(frame, "uint8"), 3)
    images = torch.randint(255, (3, 1, *frame), dtype=torch.uint8)
    stacked = stacker.transform_experience(rows_of([0, 1, 1])._replace(observation=images)).observation[-1, 0]
    assert stacker.transformed_observation_spec.shape == stacked.shape == stack
    if stack == (6, 5, 7):
        assert stacked.equal(torch.cat([each[0].permute(2, 0, 1) for each in images]))


def test_the_reward_normaliser_carries_its_sum_over_single_steps():
    normalizer = RewardNormalizer(gamma=0.5)
    for _ in range(2):
        normalizer.observe(rows_of([1], rewards=[4.0]))
    assert normalizer.moments.mean == (4 + 6) / 2
