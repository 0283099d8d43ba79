"""Relabelling, on windows whose every row is known."""

import pytest
import torch

from alf_lite import TensorSpec, UserError
from alf_lite.data.steps import BatchInfo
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


def test_each_episode_of_a_window_gets_its_own_goal_and_first_rows_earn_nothing():
    buffer = stored([0, 1, 2, 0, 1, 2, 0], [0, 1, 2, 3, 4, 5, 6], 9, window=6, length=5)
    assert column(relabelled(buffer, 1)) == [
        [1, 2, 0, 1, 2, 0],
        [2, 2, 5, 5, 5, 9],
        [-1, 0, 0, -1, 0, 0],
        [1, 0, 1, 1, 0, 1],
    ]


def test_a_window_that_starts_on_last_keeps_that_episodes_goal_there():
    buffer = stored([0, 2, 0, 1, 2], [0, 1, 2, 3, 4], 9, window=3, length=2)
    assert column(relabelled(buffer, 1))[1] == [1, 4, 4]


def test_rows_after_the_goal_are_over_until_the_next_episode():
    buffer = stored([0, 1, 1, 2, 0, 1, 1], [0, 2, 1, 2, 7, 5, 6], 9, window=7, length=6)
    assert column(relabelled(buffer, 0))[0] == [0, 2, 2, 2, 0, 1, 2]


@pytest.mark.parametrize(("old_goal", "discount"), [(2, 1), (9, 0)], ids=["it reached its goal", "it failed"])
def test_a_termination_stands_unless_the_old_goal_caused_it(old_goal, discount):
    buffer = stored([0, 1, 2], [0, 1, 2], old_goal, window=3, discounts=[1.0, 1.0, 0.0])
    batch = relabelled(buffer, 0, Hindsight("future", 1.0), copies=20)
    assert batch.discount[2, batch.observation["desired_goal"][0, :, 0] == 1].unique().tolist() == [discount]


def test_a_window_that_is_not_chosen_stays_as_it_was():
    buffer = stored([0, 1, 2], [0, 1, 2], 2, window=3, discounts=[1.0, 1.0, 0.5], rewards=[0.0, 7.0, 8.0])
    assert column(relabelled(buffer, 0, Hindsight("future", 0.0))) == [[0, 1, 2], [2] * 3, [0, 7, 8], [1, 1, 0.5]]


def test_the_goal_comes_from_within_a_long_or_open_episode():
    buffer = stored([0, *[1] * 299, 2, 0, 1, 1], list(range(304)), 999, window=2)
    assert [column(relabelled(buffer, start))[1][0] for start in (0, 301)] == [300, 303]
    ends = relabelled(buffer, 300, Hindsight("future", 1.0), copies=20).observation["desired_goal"][0]
    assert ends.unique().tolist() == [300]


@pytest.mark.parametrize(
    ("wrong", "copies", "size", "warnings"), [(2, 1, 1, 0), (3, 1, 1, 1), (1, 3, 1, 0), (3, 3, 1, 1), (3, 1, 0.0015, 1)]
)
def test_a_judge_that_often_disagrees_with_the_stored_rewards_is_reported_once(wrong, copies, size, warnings, caplog):
    rewards = [0.0, *[size - 1.0] * wrong, *[-1.0] * (99 - wrong)]
    buffer, hindsight = stored([0, *[1] * 99], list(range(100)), 999, window=100, rewards=rewards), Hindsight()
    for _ in range(2):
        relabelled(buffer, 0, hindsight, copies)
    assert caplog.text.count("disagrees") == warnings


def test_comparing_ends_after_a_hundred_batches_and_covers_each_component(caplog):
    right, wrong = (stored([0, 1, 1, 1], [0, 1, 2, 3], 9, window=4, rewards=[0.0, *[each] * 3]) for each in (-1.0, 5.0))
    for before, warnings in ((100, 0), (99, 1)):
        hindsight = Hindsight()
        for buffer in [right] * before + [wrong]:
            relabelled(buffer, 0, hindsight)
        assert caplog.text.count("disagrees") == warnings
    rows = right.everything()
    Hindsight()._compare_with_stored(
        rows._replace(reward=torch.ones(4, 1, 2)), torch.eye(2)[0].expand(4, 1, 2), rows.is_last()
    )
    assert caplog.text.count("disagrees") == 2


def test_an_observation_without_both_goals_is_refused():
    with pytest.raises(UserError, match="dict observation with"):
        Hindsight().check({"desired_goal": TensorSpec((1,))}, Judge())
