import pytest
import torch

import alf_lite
from alf_lite import BoundedTensorSpec, TensorSpec, TimeStep, TrainerConfig, UserError, common, metrics, nest, schedules
from alf_lite.context import Run
from alf_lite.data_structures import MirrorMap


def test_every_export_resolves():
    for package in (alf_lite, alf_lite.environments):
        assert all(getattr(package, name) is not None for name in package.__all__)


def test_paths_name_fields_keys_and_indices():
    step = TimeStep(observation={"b": (1, 2), "a": 3})
    assert nest.flatten_with_paths(step, "step") == [
        ("step.observation.a", 3),
        ("step.observation.b[0]", 1),
        ("step.observation.b[1]", 2),
    ]


def test_a_discrete_spec_samples_all_and_only_its_range():
    samples = BoundedTensorSpec((2,), "int32", [-1, 5], [1, 6]).sample((200,))
    assert samples.dtype == torch.int32
    assert [set(column.tolist()) for column in samples.T] == [{-1, 0, 1}, {5, 6}]


def test_specs_take_outer_dimensions_and_survive_missing_bounds():
    spec = BoundedTensorSpec((2,), torch.float32, [0, -float("inf")], float("inf"))
    assert spec.zeros((3, 4)).shape == spec.randn([3, 4]).shape == (3, 4, 2)
    assert spec.sample((50,)).isfinite().all() and (spec.sample((50,))[:, 0] >= 0).all()
    assert TensorSpec((2,), "float32") == TensorSpec([2]) != spec


def test_state_resets_only_where_asked():
    state = common.reset_state_if_necessary(
        {"h": torch.ones(2, 3)}, {"h": torch.zeros(2, 3)}, torch.tensor([False, True])
    )
    assert state["h"].tolist() == [[1, 1, 1], [0, 0, 0]]


def test_metrics_add_up_vector_rewards_by_episode():
    returns, lengths = metrics.AverageReturnMetric(10, (2,)), metrics.AverageEpisodeLengthMetric()
    assert returns.result().tolist() == [0, 0]
    for step_types in ([0, 0], [2, 1], [0, 1], [1, 2]):
        step = TimeStep(torch.tensor(step_types), torch.tensor([[1.0, 10.0]] * 2))
        returns(step), lengths(step)
    assert (returns.result().tolist(), lengths.result().item()) == ([2, 20], 2)


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("unroll_length", 0),
        ("num_env_steps", 1.5),
        ("epsilon_greedy", 2),
        ("evaluate", "no"),
        ("unroll_lenght", 3),
        ("max_seconds", float("nan")),
    ],
)
def test_a_config_refuses_a_bad_value_by_name(field, value):
    config = TrainerConfig("run", num_env_steps=1e6)
    assert repr(config.num_env_steps) == "1000000"
    with pytest.raises(UserError, match=field):
        setattr(config, field, value)


def test_schedules_follow_the_nearest_limit_of_the_current_run():
    run = Run(TrainerConfig("run", num_iterations=100, num_env_steps=1000))
    run.iteration, run.env_steps = 10, 250
    assert schedules.LinearScheduler("percent", [(0, 8), (1, 0)])() == 6
    assert schedules.LinearScheduler("iterations", [(0, 9), (8, 1), (12, 3)])() == 2
    assert [schedules.LinearScheduler("iterations", [(at, 1), (at + 5, 3)])() for at in (0, 5, 10, 15)] == [3, 3, 1, 1]
    assert schedules.StepScheduler("iterations", [(5, 1), (20, 2), (30, 3)])() == 2
    assert schedules.ExponentialScheduler("env_steps", 8, 0.5, 125)() == 2


def test_a_mirror_map_must_undo_itself():
    with pytest.raises(UserError, match="twice"):
        MirrorMap([1, 0], [1, -1], [0]).observation_matrix(2)
