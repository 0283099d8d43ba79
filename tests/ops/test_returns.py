import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from alf_lite.ops import returns


def column(*values):
    return torch.tensor(values)[:, None]


@st.composite
def layouts(draw):
    """Rewards, discounts, LAST flags and values of episodes laid end to end."""
    discount, last = [], []
    for length, terminated in draw(st.lists(st.tuples(st.integers(1, 6), st.booleans()), min_size=3, max_size=5)):
        discount += [1.0] * length + [float(not terminated)]
        last += [False] * length + [True]
    reward, value = torch.randn(2, len(last), 1, generator=torch.Generator().manual_seed(draw(st.integers(0, 99))))
    return reward, column(*discount), column(*last), value


def slow_n_step(reward, discount, last, value, row, n, gamma):
    total = 0.0
    for ahead in range(1, n + 1):
        total += gamma ** (ahead - 1) * reward[row + ahead]
        if last[row + ahead]:
            break
    return (total + gamma**ahead * discount[row + ahead] * value[row + ahead]).item()


def test_a_cut_off_episode_bootstraps_and_a_terminated_one_does_not():
    discount = torch.tensor([[1.0, 1.0], [1.0, 0.0]])
    assert returns.td_targets(torch.ones(2, 2), discount, torch.full((2, 2), 10.0), gamma=0.5).tolist() == [[6.0, 1.0]]


def test_an_n_step_return_stops_at_a_cut_off_and_bootstraps_from_its_final_observation():
    last = column(False, False, True, False, False)
    result = returns.n_step_returns(column(0.0, 1, 1, 0, 100), torch.ones(5, 1), last, gamma=0.5, n=3)
    assert [part[0].item() for part in result] == [1.5, 0.25, 2]


@given(layouts(), st.integers(1, 4))
def test_n_step_returns_match_a_plain_loop(layout, n):
    reward, discount, last, value = layout
    result = returns.n_step_returns(reward, discount, last, 0.9, n)
    targets = result.reward + result.factor * value.gather(0, result.row)
    for row in (~last[:-n, 0]).nonzero().flatten().tolist():
        assert targets[row].item() == pytest.approx(slow_n_step(*layout, row, n, 0.9), abs=1e-5)


@given(layouts(), st.sampled_from([0.0, 0.7, 1.0]))
def test_gae_is_the_lambda_weighted_mean_of_n_step_returns(layout, td_lambda):
    reward, discount, last, value = layout
    advantages = returns.generalized_advantages(reward, discount, last, value, 0.9, td_lambda)
    for row in (~last[:-1, 0]).nonzero().flatten().tolist():
        longest = len(last) - 1 - row
        weights = [(1 - td_lambda) * td_lambda**k for k in range(longest - 1)] + [td_lambda ** (longest - 1)]
        expected = sum(weight * slow_n_step(*layout, row, n, 0.9) for n, weight in enumerate(weights, 1))
        assert (advantages[row] + value[row]).item() == pytest.approx(expected, abs=1e-4)
