"""The learner's side, against scripted collectors that run in its own threads."""

import contextlib
import threading

import pytest
import torch

from alf_lite import Collectors, UserError
from alf_lite.distributed.pool import CollectorPool
from alf_lite.environments.access import Request
from alf_lite.errors import WorkerError, WorkerLostError
from alf_lite.sources.base import Unroll
from alf_lite.system.worker import Worker, pack
from alf_lite.training.episodes import RolloutStats
from alf_lite.training.loop import loop_of
from tests.building import REPLAY, OffPolicySpy, Spy, build, rows_of, world


class Scripted(Worker):
    """Its one endless episode observes 1000 * rank, and one more each step."""

    def __init__(self, name, calls, fault):
        super().__init__(name)
        self.calls, self.fault, self.steps = calls, fault, 1000 * int(name.split()[-1])

    def send(self, method, *arguments):
        self.method, self.arguments = method, arguments

    def close(self):
        pass

    def _answer(self):
        if self.method != "collect":
            return None, b""
        self.calls.release()
        if self.fault:
            return self.fault()
        steps = rows_of([1, 1, 1], [self.steps, self.steps + 1, self.steps + 2])._replace(action=torch.zeros(3, 1))
        self.steps += 3
        return None, pack((Unroll(steps, steps, 3), RolloutStats(3, []), None))


@contextlib.contextmanager
def pool_of(ctor=Spy, config=None, fault=None, **options):
    collectors, calls = Collectors(**options), threading.Semaphore(0)
    collectors.placement.start = lambda name: Scripted(name, calls, fault)
    algorithm = build(ctor, world("Counter"), collectors=collectors, **config or {})
    with contextlib.closing(CollectorPool(collectors, None, algorithm)) as pool:
        loop_of(algorithm).collectors, pool.calls = pool, calls
        yield pool, algorithm


def test_a_collector_that_replaces_a_dead_one_gets_every_call_and_the_latest_attributes(monkeypatch):
    def send(self, method, *arguments):
        self.method = method
        if method == "__init__":
            given.append(arguments[-1])

    def die_once():
        if len(given) == 1:
            raise WorkerLostError("it died.")
        return WorkerError, "enough"

    given, answer = [], Scripted._answer
    monkeypatch.setattr(Scripted, "send", send)
    monkeypatch.setattr(Scripted, "_answer", lambda self: (None, pack([])) if self.method == "reach" else answer(self))
    calls = [Request("call", "unlock", (level,)) for level in (1, 2)]
    settings = [Request("set_attr", "speed", (speed,)) for speed in (1, 2)]
    with pool_of(count=1, fault=die_once) as (pool, spy), pytest.raises(WorkerError, match="enough"):
        for request in (*settings, *calls, Request("get_attr", "speed")):
            pool.reach(request)
        spy.train_iter()
    assert given == [[], [settings[1], *calls]]


def test_a_synchronous_batch_has_one_fresh_unroll_from_each_collector_in_order():
    with pool_of(count=3) as (pool, spy):
        assert [spy.train_iter() for _ in range(2)] == [9, 9]
    assert [batch.observation[0, :, 0].tolist() for batch in spy.batches] == [[0, 1000, 2000], [3, 1003, 2003]]
    assert pool.statistics()["policy_lag"] == 0


def test_collectors_stop_when_the_queue_is_full():
    with pool_of(count=2, synchronous=False, queue_size=3) as (pool, _):
        pool.collect()
        assert all(pool.calls.acquire(timeout=60) for _ in range(1 + 3 + 2))
        assert not pool.calls.acquire(timeout=0.2)


def test_a_stale_unroll_is_counted_but_dropped_and_replay_does_not_splice_over_it():
    config = {**REPLAY, "num_updates_per_train_iter": 1}
    with pool_of(OffPolicySpy, config, count=1, synchronous=False, max_policy_lag=0) as (pool, spy):
        spy.train_iter()
        assert all(pool.calls.acquire(timeout=60) for _ in range(3))
        assert spy.train_iter() == 9
    assert pool.statistics()["dropped_unrolls"] == 2
    assert set(spy.transitions()) == {(0, 1, 1), (1, 2, 1), (9, 10, 1), (10, 11, 1)}


def test_each_collector_has_its_shard_and_the_replay_ratio_is_capped():
    config = {**REPLAY, "mini_batch_size": 6, "max_replay_ratio": 1.5}
    with pool_of(OffPolicySpy, config, count=2, synchronous=False, max_unrolls=20) as (_, spy):
        while spy._run.progress < 1:
            spy.train_iter()
    assert spy._run.env_steps == 120 and len(spy.batches) == 120 * 1.5 / 6
    assert {after - before for before, after, _ in spy.transitions()} == {1}
    assert {before // 1000 for before, _, _ in spy.transitions()} == {0, 1}


def test_the_learner_replays_while_no_unroll_arrives():
    config = {**REPLAY, "num_updates_per_train_iter": 1}
    with pool_of(OffPolicySpy, config, count=1, synchronous=False) as (pool, spy):
        spy.train_iter()
        gate = threading.Event()
        pool._collectors[0]._worker.fault = lambda: gate.wait() and (UserError, "released")
        steps = [spy.train_iter() for _ in range(10)]
        gate.set()
    assert len(spy.batches) == 11 and steps.count(0) >= 7


def lost():
    raise WorkerLostError("collector 0 exited with status 3.")


@pytest.mark.parametrize(
    ("fault", "cause"), [(lost, "status 3. It died 3 times"), (lambda: (WorkerError, "gearbox"), "0 failed:\ngearbox")]
)
def test_a_collector_that_raises_or_keeps_dying_ends_the_run(fault, cause):
    with pool_of(fault=fault, count=1) as (_, spy), pytest.raises(WorkerError, match=cause):
        spy.train_iter()
