import copy
import functools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from alf_lite import Checkpointer, UserError
from alf_lite.data_structures import BatchInfo
from alf_lite.ops import tensors
from alf_lite.ops.sequences import select_rows
from alf_lite.replay import Hindsight, ReplayBuffer
from alf_lite.replay.buffer import with_importance_weights
from alf_lite.replay.priorities import Priorities
from alf_lite.sources.base import Origin
from alf_lite.training.loop import loop_of
from alf_lite.transformers import FrameStacker
from tests.building import REPLAY, OffPolicySpy, build, rows_of, run_python, trained, world


def prioritised(count, exponent=1.0):
    buffer = ReplayBuffer(1, 200, 1, priority_exponent=exponent)
    buffer.add(rows_of([1] * count))
    return buffer


def at(*positions):
    return BatchInfo(torch.zeros(len(positions), dtype=torch.int64), torch.tensor(positions))


@given(st.lists(st.integers(1, 20), min_size=1, max_size=6), st.integers(3, 9), st.sampled_from([None, 1.0]))
def test_the_ring_offers_exactly_the_sequences_of_its_newest_steps(lengths, capacity, exponent):
    buffer, rows, done = ReplayBuffer(1, capacity, 3, priority_exponent=exponent), rows_of([1] * (3 + sum(lengths))), 0
    for length in [3, *lengths]:
        buffer.add(select_rows(rows, slice(done, done + length)))
        done += length
        found = set(map(tuple, buffer.sample(300).observation[..., 0].T.tolist()))
        assert found == {(start, start + 1, start + 2) for start in range(max(0, done - capacity), done - 2)}


def test_two_cut_off_episodes_read_back_as_six_transitions():
    spy = trained(
        OffPolicySpy, world("Counter"), 1, unroll_length=8, clear_replay_buffer=False, num_updates_per_train_iter=1
    )
    assert sorted(spy.transitions()) == sorted([(0, 1, 1), (1, 2, 1), (2, 3, 1)] * 2)


def test_equal_priorities_are_drawn_equally():
    counts = prioritised(3).sample(3000).batch_info.positions.bincount()
    assert counts.tolist() == pytest.approx([1000] * 3, abs=90)


def test_a_new_item_gets_the_largest_weight_so_far():
    buffer = prioritised(1, exponent=0.5)
    buffer.update_priorities(at(0), torch.tensor([16.0]))
    buffer.add(rows_of([1]))
    assert buffer.priorities.weights[:3].tolist() == [4, 4, 0]


def test_importance_weights_undo_the_priorities():
    buffer = prioritised(2)
    buffer.update_priorities(at(0, 1), torch.tensor([1.0, 4.0]))
    info = buffer.sample(4000, importance_exponent=0.5).batch_info
    assert info.positions.float().mean().item() == pytest.approx(0.8, abs=0.03)
    assert dict(zip(info.positions.tolist(), info.importance_weights.tolist(), strict=True)) == {0: 1, 1: 0.5}


def test_a_deep_tree_draws_in_proportion():
    priorities, slots = Priorities(100_000, 1.0, torch.device("cpu")), torch.tensor([0, 31, 5000, 99_999])
    priorities.update(slots, torch.tensor([1.0, 2, 3, 4]))
    found, counts = priorities.sample(20_000)[0].unique(return_counts=True)
    assert found.equal(slots)
    assert (counts / 20_000).tolist() == pytest.approx([0.1, 0.2, 0.3, 0.4], abs=0.015)


def test_items_position_and_priorities_survive_into_a_new_process():
    buffer = prioritised(100)
    buffer.update_priorities(at(*range(100)), torch.arange(1.0, 101))
    Checkpointer("saved", buffer=buffer).save(1)
    script = """
from alf_lite import Checkpointer
from alf_lite.replay import ReplayBuffer
from tests.building import rows_of
buffer = ReplayBuffer(1, 200, 1, priority_exponent=1.0)
Checkpointer("saved", buffer=buffer).load()
buffer.add(rows_of([0], [100]))
items, weights = buffer.everything().observation.flatten(), buffer.priorities.weights[:101]
print(buffer.position, items.int().tolist(), weights.int().tolist())
"""
    assert run_python("-c", script).strip() == f"101 {list(range(101))} {[*range(1, 101), 100]}"


def test_no_episode_is_spliced_across_a_restart():
    def spy():
        return build(OffPolicySpy, world("Counter", 1, {"length": 50}), unroll_length=5, **REPLAY)

    before, after = spy(), spy()
    before.train_iter()
    Checkpointer("saved", algorithm=before).save(1)
    Checkpointer("saved", algorithm=after).load()
    after.train_iter()
    assert loop_of(after).source.shards.buffer.position == 10
    assert set(after.transitions()) == {(start, start + 1, 1) for start in range(4)}


def test_no_stack_reaches_across_a_dropped_unroll():
    stacker = functools.partial(FrameStacker, stack_size=2)
    replay = loop_of(build(OffPolicySpy, world("Counter"), data_transformer_ctor=stacker, **REPLAY)).source.shards
    replay.add(rows_of([0, 1], [1, 2]))
    replay.add(rows_of([1, 1], [7, 8]), [Origin(continues=False)])
    assert replay.transformed(replay.buffer.everything()).observation[:, 0].tolist() == [[1, 1], [1, 2], [7, 7], [7, 8]]


def test_a_buffer_that_cannot_fit_is_refused_at_once_with_its_size():
    with pytest.raises(UserError, match=r"needs 20,000\.0 GB"):
        build(OffPolicySpy, world("Counter"), replay_buffer_length=10**12, **REPLAY).uses_replay()


def relabelled(hindsight, goal=50, **config):
    spy = trained(
        OffPolicySpy, world("Walk", 2, {"goal": goal}), 1, unroll_length=12, hindsight=hindsight, **REPLAY, **config
    )
    found = set()
    for batch in spy.batches:
        achieved, desired = (batch.observation[key][..., -1] for key in ("achieved_goal", "desired_goal"))
        table = torch.stack([achieved[0], *desired, batch.reward[1], batch.discount[1]], 1)
        found |= set(map(tuple, table[batch.valid[0]].tolist()))
    return found


@pytest.mark.parametrize("priority_replay", [False, True])
def test_final_hindsight_sets_the_goal_on_both_sides_and_only_the_last_step_succeeds(priority_replay):
    found = relabelled(Hindsight("final", 1.0), priority_replay=priority_replay, data_transformer_ctor=FrameStacker)
    assert found == {(0, 3, 3, -1, 1), (1, 3, 3, -1, 1), (2, 3, 3, 0, 0)}


def test_future_hindsight_draws_every_later_goal_of_the_episode_and_keeps_its_share():
    pairs = {(start, goal) for start, goal, *_ in relabelled(Hindsight("future", 0.8))}
    assert pairs == {(start, goal) for start in range(3) for goal in (*range(start + 1, 4), 50)}


def test_a_buffer_must_hold_one_sequence_with_its_history_and_fit_in_memory():
    with pytest.raises(UserError, match="spans 5 steps"):
        ReplayBuffer(1, 4, 2, history=3)
    with pytest.raises(UserError, match="replay_buffer_length"):
        ReplayBuffer(1, 10**14, 2).add(rows_of([0]))


def test_history_is_the_first_step_at_the_start_and_whole_after_the_ring_wraps():
    buffer = ReplayBuffer(2, 6, 1, history=2)
    buffer.add(tensors.concat([rows_of([0, 1, 1])] * 2, 1))
    assert buffer.windows(at(0)).observation.flatten().tolist() == [0, 0, 0] and buffer.weight == 6
    assert buffer.everything().observation[:, 0, 0].tolist() == [0, 0, 0, 1, 2]
    buffer.add(tensors.concat([rows_of([1] * 7, list(range(3, 10)))] * 2, 1))
    assert buffer.starts == range(6, 10)


def test_a_saved_buffer_loads_before_or_after_its_storage_exists():
    empty, restored, full = ReplayBuffer(1, 4, 1), ReplayBuffer(1, 4, 1), ReplayBuffer(1, 4, 1)
    full.add(rows_of([0, 1]))
    restored.load_state_dict(full.state_dict())
    restored.cut_off_episodes()
    empty.prepare(rows_of([0]))
    empty.load_state_dict(full.state_dict())
    assert empty.everything().observation.flatten().tolist() == [0, 1]


def test_only_a_sequence_with_no_step_to_train_is_left_out_of_the_scale():
    drawn = tensors.concat([rows_of(each) for each in ([2, 2], [2, 0], [1, 1])], 1)
    drawn = drawn._replace(batch_info=BatchInfo(importance_weights=torch.tensor([0.1, 1.0, 4.0])))
    assert with_importance_weights(drawn, slice(0, 2), 1.0).batch_info.importance_weights.tolist() == [1, 1, 0.25]


def test_restored_priorities_fill_just_the_given_slots_and_new_ones_get_the_largest():
    priorities = Priorities(5000, 1.0, torch.device("cpu"))
    priorities.update(torch.tensor([0, 4999]), torch.tensor([2.0, 5.0]))
    saved = {name: value.clone() for name, value in priorities.state_dict().items()}
    priorities.restore(saved, torch.tensor([0, 1]))
    assert (priorities.weights[:2].tolist(), priorities.total) == ([2, 5], 7)
    priorities.restore(None, torch.tensor([3]))
    assert (priorities.weights[3], priorities.total) == (1, 1)


def test_saving_copies_only_the_filled_steps_and_a_full_buffer_not_at_all():
    buffer = ReplayBuffer(1, 8, 1)
    buffer.add(rows_of([0, 1]))
    assert buffer.state_dict()["leaves"][0].untyped_storage().nbytes() == 2 * 4
    buffer.add(rows_of([1] * 9))
    assert buffer.state_dict()["leaves"][0] is buffer.stored.step_type


def test_a_priority_counts_by_its_size_and_keeps_no_graph():
    buffer = prioritised(2)
    buffer.update_priorities(at(0), torch.tensor([-3.0], requires_grad=True))
    assert buffer.priorities.weights[0] == 3 and not buffer.priorities.weights.requires_grad


def test_a_copy_of_a_buffer_takes_steps_of_its_own():
    buffer, rows = ReplayBuffer(1, 4, 1), rows_of([1, 1])
    buffer.add(rows)
    other = copy.deepcopy(buffer)
    other.add(rows_of([1, 1], [7, 8]))
    buffer.add(rows)
    assert [each.everything().observation.flatten().tolist() for each in (buffer, other)] == [
        [0, 1, 0, 1],
        [0, 1, 7, 8],
    ]


def test_steps_in_bfloat16_are_stored_without_their_graph():
    buffer, rows = ReplayBuffer(1, 4, 2), rows_of([1, 1])
    buffer.add(rows._replace(observation=rows.observation.bfloat16().requires_grad_()))
    stored = buffer.sample(1).observation
    assert (stored.flatten().tolist(), stored.dtype, stored.requires_grad) == ([0, 1], torch.bfloat16, False)


def test_a_priority_that_could_not_be_read_at_once_is_refused_when_asked(monkeypatch):
    monkeypatch.setattr("alf_lite.ops.devices.is_free_to_read", lambda tensor: False)
    buffer = ReplayBuffer(1, 4, 2, priority_exponent=1.0)
    buffer.add(rows_of([1, 1]))
    buffer.update_priorities(buffer.sample(1).batch_info, torch.tensor([torch.nan]))
    assert buffer.weight == 1
    for ask in (buffer.priorities.refuse_diverged, buffer.state_dict):
        with pytest.raises(UserError, match="not finite"):
            ask()


def test_steps_that_are_on_its_device_are_not_copied_on_the_way(monkeypatch):
    monkeypatch.setattr("alf_lite.ops.devices.moved", None)
    (buffer := ReplayBuffer(1, 4, 2)).add(rows_of([1, 1]))
    assert buffer.is_ready
