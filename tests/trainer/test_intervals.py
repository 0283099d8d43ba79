import pytest

from alf_lite import Checkpointer, UserError
from tests.building import metrics_of, quickly

STEPS = {"summary_interval_steps": 100, "eval_interval_steps": 300, "checkpoint_interval_steps": 200}
ONLY_THOSE = {"num_iterations": 0, "evaluate": True, "num_eval_episodes": 1, "num_checkpoints": 1}


def train_to(steps, environments, length):
    params = {"create_environment.num_parallel_environments": environments}
    quickly("a2c", "Pendulum-v1", num_env_steps=steps, unroll_length=length, params=params, **STEPS, **ONLY_THOSE)


@pytest.mark.parametrize(("environments", "length"), [(10, 2), (5, 10)])
def test_intervals_in_steps_line_up_whatever_an_iteration_takes(environments, length):
    train_to(700, environments, length)
    lines = metrics_of()
    assert [line["env_steps"] for line in lines] == [*range(100, 701, 100)]
    assert [line["env_steps"] for line in lines if "eval_return" in line] == [300, 600, 700]
    saved = Checkpointer("run/train/algorithm").steps()
    assert [each * environments * length for each in saved] == [200, 400, 600, 700]


def test_an_interval_ends_with_the_first_iteration_past_it_and_a_resume_keeps_the_grid():
    train_to(240, 8, 10)
    train_to(560, 8, 10)
    assert [line["env_steps"] for line in metrics_of()] == [160, 240, 320, 400, 560]


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"eval_interval_steps": 9}, "evaluate = True"),
        ({"summary_interval_steps": 9, "dataset": "d"}, "takes no steps"),
    ],
)
def test_an_interval_that_would_never_end_is_refused(settings, cause):
    with pytest.raises(UserError, match=cause):
        quickly(**settings)
