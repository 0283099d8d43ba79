import functools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from alf_lite import Collectors, UserError
from alf_lite.replay.buffer import BlockBuffer
from alf_lite.sources.base import Origin
from alf_lite.training.loop import loop_of
from alf_lite.transformers import FrameStacker
from tests.building import REPLAY, OffPolicySpy, build, metrics_of, quickly, rows_of, world


def shards_for(shards, n_step=1, stack=1, **config):
    stacker = functools.partial(FrameStacker, stack_size=stack) if stack > 1 else None
    ctor, collectors = functools.partial(OffPolicySpy, bootstrap_rows=n_step), Collectors(3, num_shards=shards)
    algorithm = build(ctor, world("Counter"), collectors=collectors, data_transformer_ctor=stacker, **REPLAY, **config)
    return loop_of(algorithm).source.shards


def fill(shards, ranks, length):
    """Each collector has one endless episode, which observes 1000 * (rank + 1) and one more each step."""
    taken = dict.fromkeys(ranks, 0)
    for rank in ranks:
        first, taken[rank] = 1000 * (rank + 1) + taken[rank], taken[rank] + length
        shards.add(rows_of([1] * length, range(first, first + length)), [Origin(rank)])
    return taken


def sequences(shards):
    batch = shards.transformed(shards.sample(600))
    return {tuple(map(tuple, column)) for column in batch.observation.transpose(0, 1).int().tolist()}


@given(st.lists(st.integers(0, 2), min_size=1, max_size=8), *[st.integers(1, 3)] * 3, st.integers(1, 5), st.booleans())
def test_shared_shards_hold_each_sequence_once_and_splice_none(ranks, count, n_step, stack, length, prioritised):
    shards, own = (shards_for(each, n_step, stack, priority_replay=prioritised) for each in (count, None))
    taken = fill(shards, ranks, length)
    fill(own, ranks, length)
    expected = sum(max(0, steps - n_step) for steps in taken.values())
    assert len(shards.buffers) == count and sum(buffer.weight for buffer in shards.buffers) == expected
    assert shards.is_ready == bool(expected)
    if expected:
        assert sequences(shards) == sequences(own)


def test_a_ring_that_has_wrapped_round_still_splices_nothing_after_a_resume():
    shards, restored = (shards_for(1, 2, 2, replay_buffer_length=23) for _ in range(2))
    fill(shards, [0, 1, 2] * 5, 4)
    restored.load_state_dict(shards.state_dict())
    restored.prepare(rows_of([1]))
    assert sequences(restored) == sequences(shards) and len(sequences(shards)) == 3 * 4
    assert all(torch.tensor(sequence).diff(dim=0).eq(1).all() for sequence in sequences(restored))
    for other, cause in ((shards_for(1, 3, 2), "another length"), (shards_for(2), "num_shards = 1")):
        with pytest.raises(UserError, match=cause):
            other.load_state_dict(shards.state_dict())
    with pytest.raises(UserError, match=r"Set Collectors\.num_shards again"):
        loop_of(build(OffPolicySpy, world("Counter"), **REPLAY)).source.load_state_dict(shards.state_dict())


@pytest.mark.slow
def test_a_run_resumes_with_another_number_of_collectors():
    options = {"initial_collect_steps": 0, "priority_replay": True, "params": {"DqnAlgorithm.n_step": 1}}
    quickly("dqn", collectors=Collectors(1), **options)
    source = loop_of(
        quickly("dqn", collectors=Collectors(2, num_shards=1), num_iterations=3, **options).algorithm
    ).source
    assert [buffer.position for buffer in source.shards.buffers] == [32] and metrics_of()[-1]["iteration"] == 3


def test_a_shard_is_ready_with_its_first_whole_sequence():
    buffer, ready = BlockBuffer(1, 10, 2), []
    for length in (1, 1, 2):
        buffer.add_block(rows_of([1] * length), 0, None)
        ready.append(buffer.is_ready)
    assert ready == [False, False, True]


@pytest.mark.parametrize("exponent", [None, 1.0])
def test_a_block_that_repeats_nothing_keeps_its_first_sequence_and_only_priorities_give_weights(exponent):
    buffer = BlockBuffer(1, 10, 2, 0, "cpu", exponent)
    buffer.add_block(rows_of([1, 1]), 0, None)
    assert (
        isinstance(buffer.draw(1).batch_info.importance_weights, torch.Tensor) == bool(exponent) and buffer.weight == 1
    )
