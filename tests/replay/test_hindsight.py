"""Relabelling, on sequences whose every step is known."""

import contextlib

import pytest
import torch

from alf_lite import TensorSpec, UserError
from alf_lite.data_structures import BatchInfo
from alf_lite.replay import Hindsight, ReplayBuffer
from tests.building import rows_of


class Judge:
    def judge_goals(self, achieved, desired):
        reached = (achieved == desired)[:, 0]
        return reached.float() - 1, reached


def stored(step_types, achieved, desired, window, length=1, discounts=None, rewards=None):
    rows = rows_of(step_types, rewards=rewards or [-1.0 * bool(each) for each in step_types])
    goals = {"achieved_goal": achieved, "desired_goal": [desired] * len(achieved)}
    rows = rows._replace(
        observation={key: torch.tensor(values).float()[:, None, None] for key, values in goals.items()}
    )
    buffer = ReplayBuffer(1, len(step_types), window, length=length)
    buffer.add(rows if discounts is None else rows._replace(discount=torch.tensor(discounts)[:, None]))
    return buffer


def relabelled(buffer, start, hindsight=None, copies=1):
    batch = buffer.windows(BatchInfo(torch.zeros(copies, dtype=torch.int64), torch.full((copies,), start)))
    return (hindsight or Hindsight("final", 1.0)).relabel(batch, buffer, Judge(), 0)


def column(batch):
    fields = batch.step_type, batch.observation["desired_goal"], batch.reward, batch.discount
    return [each.flatten().tolist() for each in fields]


def test_each_episode_of_a_sequence_gets_its_own_goal_and_first_steps_earn_nothing():
    buffer = stored([0, 1, 2, 0, 1, 2, 0], [0, 1, 2, 3, 4, 5, 6], 9, window=6, length=5)
    assert column(relabelled(buffer, 1)) == [
        [1, 2, 0, 1, 2, 0],
        [2, 2, 5, 5, 5, 9],
        [-1, 0, 0, -1, 0, 0],
        [1, 0, 1, 1, 0, 1],
    ]


def test_a_sequence_that_starts_on_last_keeps_that_episodes_goal_there():
    buffer = stored([0, 2, 0, 1, 2], [0, 1, 2, 3, 4], 9, window=3, length=2)
    assert column(relabelled(buffer, 1))[1] == [1, 4, 4]


def test_steps_after_the_goal_are_over_until_the_next_episode():
    buffer = stored([0, 1, 1, 2, 0, 1, 1], [0, 2, 1, 2, 7, 5, 6], 9, window=7, length=6)
    assert column(relabelled(buffer, 0))[0] == [0, 2, 2, 2, 0, 1, 2]


@pytest.mark.parametrize(("old_goal", "discount"), [(2, 1), (9, 0)], ids=["it reached its goal", "it failed"])
def test_a_termination_stands_unless_the_old_goal_caused_it(old_goal, discount):
    buffer = stored(
        [0, 1, 2], [0, 1, 2], old_goal, window=3, discounts=[1.0, 1.0, 0.0], rewards=[0, -1.0, -(old_goal != 2)]
    )
    batch = relabelled(buffer, 0, Hindsight("future", 1.0), copies=20)
    assert batch.discount[2, batch.observation["desired_goal"][0, :, 0] == 1].unique().tolist() == [discount]


def test_a_sequence_that_is_not_chosen_stays_as_it_was():
    buffer = stored([0, 1, 2], [0, 1, 2], 2, window=3, discounts=[1.0, 1.0, 0.5], rewards=[0.0, -1.0, 0.0])
    assert column(relabelled(buffer, 0, Hindsight("future", 0.0))) == [[0, 1, 2], [2] * 3, [0, -1, 0], [1, 1, 0.5]]


def test_the_goal_comes_from_within_a_long_or_open_episode():
    buffer = stored([0, *[1] * 299, 2, 0, 1, 1], list(range(304)), 999, window=2)
    assert [column(relabelled(buffer, start))[1][0] for start in (0, 301)] == [300, 303]
    ends = relabelled(buffer, 300, Hindsight("future", 1.0), copies=20).observation["desired_goal"][0]
    assert ends.unique().tolist() == [300]


def refused_if(is_refused):
    return pytest.raises(UserError, match="that the task does not pay") if is_refused else contextlib.nullcontext()


@pytest.mark.parametrize(
    ("wrong", "copies", "size", "is_refused"),
    [(2, 20, 1, False), (3, 20, 1, True), (3, 20, 0.005, True), (1, 20, 10, True), (99, 20, 0.0005, False)],
)
def test_a_judge_may_differ_from_the_stored_rewards_only_as_rounding_would(wrong, copies, size, is_refused):
    rewards = [0.0, *[size - 1.0] * wrong, *[-1.0] * (99 - wrong)]
    buffer = stored([0, *[1] * 99], list(range(100)), 999, window=100, rewards=rewards)
    with refused_if(is_refused):
        relabelled(buffer, 0, Hindsight(), copies)


@pytest.mark.parametrize(("paid", "before", "is_refused"), [(0.0, 99, True), (0.0, 100, False), (5.0, 100, True)])
def test_after_a_hundred_batches_only_a_reward_that_the_judge_never_gives_is_refused(paid, before, is_refused):
    right, wrong = (stored([0, 1, 1, 1], [0, 1, 2, 3], 9, 4, rewards=[0.0, *[each] * 3]) for each in (-1.0, paid))
    hindsight = Hindsight()
    for _ in range(before):
        relabelled(right, 0, hindsight)
    with refused_if(is_refused):
        relabelled(wrong, 0, hindsight)


def test_each_component_of_a_reward_is_compared():
    rows = stored([0, 1, 1, 1], [0, 1, 2, 3], 9, window=4).everything()._replace(reward=torch.ones(4, 1, 2))
    with refused_if(True):
        Hindsight()._compare_with_stored(rows, torch.eye(2)[0].expand(2, 4, 1, 2), rows.is_last())


def test_a_first_step_that_a_resume_cut_off_is_not_compared():
    buffer = stored([0, 1, 2, 0], [0, 1, 2, 3], 9, window=4, rewards=[0.0, -1.0, -1.0, 0.0])
    buffer.cut_off_episodes()
    assert column(relabelled(buffer, 0, Hindsight(proportion=0.0)))[2] == [0, -1, -1, 0]


def test_a_judge_that_ends_episodes_which_went_on_is_refused():
    with pytest.raises(UserError, match="its own compute_terminated"):
        relabelled(stored([0, 1, 1, 1], [0, 2, 2, 2], 2, window=4, rewards=[0.0] * 4), 0)


def test_an_observation_without_both_goals_is_refused():
    with pytest.raises(UserError, match="dict observation with"):
        Hindsight().check({"desired_goal": TensorSpec((1,))}, Judge())
