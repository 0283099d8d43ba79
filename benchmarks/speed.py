"""Whole training, in steps a second, beside the fastest peer with the same hyperparameters.

The peers are Stable-Baselines3 and SBX, or rsl_rl. Every set-up of processes and threads is warmed up and tried once
on each side. The fastest of each are then timed in turns, and the result is the median.
"""

import argparse
import contextlib
import functools
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from alf_lite.config.portable_call import PortableCall
from alf_lite.environments import create_environment
from alf_lite.system.machine import available_cores
from alf_lite.system.worker import ProcessWorker
from benchmarks.contenders import Baselines, Ours, RslRl
from benchmarks.jobs import JOBS, Job

PEERS = ("stable_baselines3", "sbx")
THREADS = sorted({1, min(available_cores(), 4), available_cores()})

Maker = functools.partial[Any]


def physics_seconds() -> float:
    """One bare ``stepSimulation`` of the humanoid under random actions, with the other cores idle."""
    import pybullet

    times, simulate = [], pybullet.stepSimulation

    def timed(client: int) -> None:
        start = time.perf_counter()
        simulate(client)
        times.append(time.perf_counter() - start)

    pybullet.stepSimulation = timed
    with contextlib.closing(create_environment("HumanoidBulletEnv-v0", 8)) as env:
        for _ in range(200):
            env.step(0.3 * env.action_spec().randn((8,)))
    pybullet.stepSimulation = simulate
    return statistics.mean(times)


@contextlib.contextmanager
def started(make: Callable[[], Any]) -> Iterator[ProcessWorker]:
    with contextlib.closing(ProcessWorker("a contender")) as worker:
        worker.build(PortableCall(make))
        worker.receive()
        yield worker


def peers_of(job: Job, device: str, allowed: Sequence[str]) -> dict[str, dict[str, Maker]]:
    """For each peer, its set-ups."""
    if job.libraries == ("rsl_rl",):
        ((_, count),) = job.peer_set_ups
        return {"rsl_rl": {f"{n} threads": functools.partial(RslRl, job, device, n, count) for n in THREADS}}
    return {
        library: {
            f"{kind} {count}, {n} threads": functools.partial(Baselines, job, device, n, library, kind, count)
            for kind, count in job.peer_set_ups
            for n in THREADS
        }
        for library in job.libraries
        if library in allowed
    }


def ours_of(job: Job, device: str, caches: str | None) -> dict[str, Maker]:
    """Each compiled set-up starts with an empty cache of its own."""
    return {
        f"{mixin or 'plain'}, {n} threads": functools.partial(
            Ours, job, device, n, mixin, caches and f"{caches}/{mixin}{n}"
        )
        for mixin in job.mixins
        for n in THREADS
    }


def fastest(label: str, makers: Mapping[str, Maker], seconds: float) -> tuple[str, float]:
    """The set-up, and the CPU seconds of its compiler."""
    tried = {}
    for set_up, make in makers.items():
        with started(make) as worker:
            tried[set_up] = worker.call("rate", seconds), worker.call("compiler_seconds")
        print(f"  {label}, {set_up}: {tried[set_up][0]:,.0f} steps/s", flush=True)
    return (best := max(tried, key=tried.__getitem__)), tried[best][1]


def compare(name: str, flags: argparse.Namespace) -> None:
    job = JOBS[name]
    with contextlib.ExitStack() as stack:
        sides = {**(peers := peers_of(job, flags.device, flags.peers)), "eager": ours_of(job, flags.device, None)}
        if flags.compile:
            sides["compiled"] = ours_of(job, flags.device, stack.enter_context(tempfile.TemporaryDirectory()))
        chosen = {label: fastest(f"{name}, {label}", makers, flags.seconds / 2) for label, makers in sides.items()}
        workers = {label: stack.enter_context(started(sides[label][set_up])) for label, (set_up, _) in chosen.items()}
        rounds = [
            {label: worker.call("rate", flags.seconds) for label, worker in workers.items()}
            for _ in range(flags.repeats)
        ]
        rates = {label: statistics.median(each[label] for each in rounds) for label in sides}
        for label, worker in workers.items():
            figures = (
                f"{rates[label]:,.0f} steps/s ({chosen[label][0]}), at most {worker.call('peak_gigabytes'):.2f} GB"
            )
            if label not in peers:
                figures += f", {rates[label] / max(map(rates.__getitem__, peers)):.2f} times the faster peer"
                figures += f", warm-up {worker.call('warm_up_seconds'):.1f} s"
                ratios = [each[label] / max(map(each.__getitem__, peers)) for each in rounds]
                figures += f", by round {min(ratios):.2f} to {max(ratios):.2f} times"
            if label == "compiled":
                figures += f", beside {chosen[label][1]:.1f} s of the compiler"
            print(f"{name}, {label}: {figures}", flush=True)
    if name == "humanoid":
        best = max(rates[label] for label in rates if label not in peers)
        print(f"{name}: bare physics is {physics_seconds() * best / available_cores():.0%} of the cores' time")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=[name for name in JOBS if name != "mjlab"])
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=PEERS)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--compile", action="store_true", help="also time TrainerConfig.compile")
    parser.add_argument("--seconds", type=float, default=4, help="the least time for each measurement")
    parser.add_argument("--repeats", type=int, default=3)
    flags = parser.parse_args()
    for name in flags.jobs:
        compare(name, flags)


if __name__ == "__main__":
    main()
