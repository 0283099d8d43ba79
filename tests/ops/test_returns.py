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


def test_vtrace_does_not_cross_a_cut_off():
    last, value = column(False, True, False, False), column(2.0, 2, 50, 50)
    advantage, target = returns.vtrace(torch.zeros(4, 1), torch.ones(4, 1), last, value, torch.zeros(4, 1), gamma=1.0)
    assert (advantage[0].item(), target[0].item()) == (0, 2)


@given(layouts(), st.sampled_from([0.7, 1.0]))
def test_vtrace_on_policy_is_gae(layout, td_lambda):
    advantage, target = returns.vtrace(*layout, torch.zeros_like(layout[0]), 0.9, td_lambda)
    expected = returns.generalized_advantages(*layout, 0.9, td_lambda)
    torch.testing.assert_close((advantage, target), (expected, expected + layout[3][:-1]))


def test_vtrace_clips_each_ratio_by_its_own_bound():
    # Errors are 1 + 0.5 * 4 - 2 = 1 and 3 + 0.5 * 8 - 4 = 3; rho is 2 and 0.5, and the first c is 1.
    steps = column(0.0, 1, 3), torch.ones(3, 1), column(False, False, False), column(2.0, 4, 8)
    advantage, target = returns.vtrace(*steps, column(3.0, 0.5, 1).log(), gamma=0.5, rho_clip=2.0, c_clip=1.0)
    assert target.flatten().tolist() == pytest.approx([2 + 2 * 1 + 0.5 * 1.5, 4 + 1.5])
    assert advantage.flatten().tolist() == pytest.approx([2 * (1 + 0.5 * 5.5 - 2), 1.5])
