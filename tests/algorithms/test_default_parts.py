"""The default agent's exploration, memory and statistics of returns, each by itself."""

import pytest
import torch
from torch.testing import assert_close

from alf_lite import BoundedTensorSpec, Experience, TensorSpec, TimeStep, specs
from alf_lite.algorithms import HeldNoise, MemoryTraces, Novelty, ReturnTracker, history_gain, repeat_gain
from alf_lite.networks import ActionLayout


def test_a_draw_of_noise_is_held_for_k_steps_with_a_chance_of_one_in_k_times_k_plus_one():
    noise = HeldNoise(ActionLayout(TensorSpec(()), BoundedTensorSpec((1,))))
    state, draws = specs.zeros(noise.state_spec, (20_000,)), []
    for _ in range(5):
        draws.append((state := noise.advanced(state, 0.0, longest=4)).noise[:, 0])
    held = (torch.stack(draws) == draws[0]).sum(0)
    assert (held.bincount(minlength=6) / 20_000).tolist() == pytest.approx(
        [0, 1 / 2, 1 / 6, 1 / 12, 1 / 4, 0], abs=0.01
    )


def test_random_choices_begin_with_the_chance_epsilon_and_are_allowed_ones():
    noise = HeldNoise(ActionLayout(TensorSpec(()), BoundedTensorSpec((), "int64", 0, 3)))
    state = noise.advanced(specs.zeros(noise.state_spec, (20_000,)), 0.3, longest=4)
    chosen = noise.choices(state, torch.zeros(20_000, 1, dtype=torch.int64), torch.tensor([True, True, False, True]))
    assert (chosen[:, 0].bincount() / 20_000).tolist() == pytest.approx([0.8, 0.1, 0, 0.1], abs=0.01)


def test_a_cell_is_new_once_in_an_episode_and_pays_less_as_more_episodes_reach_it():
    novelty, cells = Novelty(1, 2), []
    visited = specs.zeros(novelty.state_spec, (1,))
    for number, symbols in [(0.1, [1, 0]), (0.4, [1, 0]), (0.6, [1, 0]), (0.1, [0, 1]), (0.2, [0, 1])]:
        cell, visited = novelty(torch.tensor([[number]]), torch.tensor([symbols]).float(), visited)
        cells.append(cell)
    cells = torch.cat(cells)
    assert (cells >= 0).tolist() == [True, False, True, True, False]
    novelty.observe(cells), novelty.observe(cells[:1].repeat(3))
    assert_close(novelty.bonus(cells), torch.tensor([0.5, 0, 1, 1, 0]) / 0.5)


def test_memory_holds_four_delays_three_traces_and_the_first_input_as_differences():
    memory = MemoryTraces(1, 1)
    state = torch.full((1, *memory.state_spec.shape), 99.0)
    for time, value in enumerate([8.0, 0.0, 16.0]):
        output, state = memory(torch.tensor([[value]]), torch.tensor([[1.0]]), torch.tensor([time == 0]), state)
    seen, acted = output.float().view(8, 2).T
    assert (seen + 16).tolist() == [0, 8, 8, 8, 6, 7.5, 7.875, 8]
    assert (acted + 1).tolist() == [1, 0, 0, 0, 1 / 4, 1 / 16, 1 / 64, 0]


@pytest.mark.parametrize(
    ("source", "is_needed"), [("present", False), ("noise", False), ("past", True), ("rarely", True)]
)
def test_history_gains_only_where_the_errors_depend_on_it(source, is_needed):
    present, history, action = torch.randn(12_000, 2), torch.randn(12_000, 6), torch.randn(12_000, 1).sign()
    history[:, 0] = present[:, 0].sin()
    past = action[:, 0] * history[:, 3].sign()
    errors = {
        "present": present[:, 0].sin(),
        "noise": torch.randn(12_000),
        "past": past,
        "rarely": past * (present[:, 1] > 2),
    }
    gain = history_gain(
        present, history, action, errors[source] + 0.01 * torch.randn(12_000), torch.arange(12_000) % 4 == 0
    )
    assert gain > 0.4 if is_needed else gain < 0.1


@pytest.mark.parametrize(("rule", "gain"), [("fixed", 0), ("drawn at each step", 0), ("drawn for each episode", 1)])
def test_repeats_gain_only_where_hidden_state_fixes_what_follows(rule, gain):
    """A walk on four places, whose next place comes from a table of places and actions."""
    action, place, tables = torch.randint(2, (512, 8)), torch.zeros(512, 8).long(), torch.randint(4, (512, 8, 4, 2))
    for time in range(511):
        table = {"fixed": tables[0, :1].expand(8, 4, 2), "drawn at each step": tables[time]}.get(
            rule, tables[time // 32]
        )
        place[time + 1] = table[range(8), place[time], action[time]] * (time % 32 < 31)
    step_type = torch.tensor([0, *[1] * 30, 2]).repeat(16)[:, None].expand(-1, 8)
    found = repeat_gain(Experience(step_type, observation={"place": place}, action=action))
    assert found == pytest.approx(gain, abs=0.06)


def tracked(tracker, episodes, truncated=False, last=2):
    """Hands it episodes of equal length, side by side."""
    rewards, gamma = torch.tensor(episodes, dtype=torch.float32).T, 1 - 1 / float(tracker.horizon)
    rewards = torch.cat([rewards[:1] * 0, rewards])
    step_type = torch.ones_like(rewards, dtype=torch.int32)
    step_type[0], step_type[-1] = 0, last
    sums = [torch.zeros(rewards.shape[1], 5)]
    for kind, reward in zip(step_type, rewards, strict=True):
        sums.append(tracker(TimeStep(kind), reward, gamma, sums[-1]))
    tracker.observe(
        Experience(step_type, discount=((step_type != 2) | truncated).float()), torch.stack(sums[1:]), gamma
    )
    return tracker


def test_the_scale_is_a_quarter_of_the_largest_discounted_return_whatever_one_episode_pays():
    assert tracked(ReturnTracker(), [[0, 0]] * 4).scale == 0
    assert tracked(ReturnTracker(), [[-2, -2]] * 40).scale == pytest.approx(2 * 1.95 / 4)
    assert tracked(ReturnTracker(), [[-2, -2]] * 40 + [[1e9, 0]]).scale == pytest.approx(2 * 1.95 / 4)
    assert tracked(ReturnTracker(), [[-2, -2]] * 40, truncated=True).scale == pytest.approx(2 * 20 / 4)


def test_flatness_is_the_share_of_recent_episodes_that_tie_for_the_worst():
    assert tracked(tracker := ReturnTracker(), [[-1]] * 3 + [[5]]).flatness == 0.75
    assert tracked(tracker, [[5]] * 64).flatness == 0
    assert tracked(ReturnTracker(), [[-0.1] * 9] * 2, last=1).flatness == 1
    assert tracked(ReturnTracker(), [[1, 2], [3, 4]], last=1).flatness == 0.25


@pytest.mark.parametrize(
    ("rewards", "horizon"),
    [([1] * 5, 20), ([1] * 60, 60), ([1] * 500, 100), ([0] * 400 + [1] * 100, 100), ([1] * 50 + [0] * 450, 400)],
)
def test_the_horizon_follows_the_episodes_and_grows_while_rewards_come_early(rewards, horizon):
    tracker = ReturnTracker()
    for _ in range(5):
        tracked(tracker, [rewards] * 20)
    assert tracker.horizon == horizon
