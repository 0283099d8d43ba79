"""Break the algorithms, searches, losses, replay and transformers in one small way each, and see that a test fails.

``python -m tests.mutation [TEXT ...]`` tries the mutants whose names hold any of those texts, or all. Each runs in a
fork of this process, against the tests that execute its line, the most promising first. A mutant
that survives needs a test, or a line in ``equivalent.txt`` that says why no test can tell it from the original.
"""

import collections
import gc
import multiprocessing
import os
import signal
import sys
import time
from multiprocessing.connection import wait
from pathlib import Path

import pytest

from alf_lite.system.machine import available_cores
from tests.building import ROOT
from tests.mutation import mutants

SOURCES = (
    "algorithm.py",
    "algorithms/**/*.py",
    "api/distillation.py",
    "ops/losses.py",
    "ops/returns.py",
    "replay/*.py",
    "training/building.py",
    "transformers/*.py",
)
TESTS = (
    *("algorithms", "networks", "ops", "replay", "sources", "transformers"),
    *(f"training/test_{name}.py" for name in ("compiled", "loop", "own_parts", "own_unroll")),
    *("api/test_distillation.py", "trainer/test_nothing_lost.py", "test_released_numbers.py", "test_stored_formats.py"),
)
#: Tests that learn a task take long, and notice little.
NOT_LEARNING = "not (learns or bootstrap_at or recalls or tunes or teaches or pays_more or beside_a_recurrent)"
SLOWEST_TEST, HANGING = 2.0, 20  # Seconds.
EQUIVALENT = Path(__file__).with_name("equivalent.txt")


class Plugin:
    def __init__(self, chosen):
        self.chosen, self.survivors, self.failed = chosen, [], False
        self.output = os.fdopen(os.dup(1), "w")  # pytest captures the usual one.

    def pytest_runtest_logreport(self, report):
        self.failed |= report.failed

    def pytest_runtestloop(self, session):
        assert not session.testsfailed, "some test modules cannot be imported"
        self.items, self.functions = session.items, mutants.live_functions()
        gc.freeze()  # Otherwise each fork would copy all the memory that its garbage collector visits.
        shares = [range(start, len(self.items), available_cores()) for start in range(available_cores())]
        self.traces = {index: trace for _, found in in_forks(self.trace, shares) for index, trace in found.items()}
        # A fork takes a copy of this, so it tries first the tests that have already caught a mutant nearby.
        self.kills = collections.Counter()
        for mutant, killer in in_forks(self.first_to_fail, self.chosen):
            if killer == "none":
                self.survivors.append(mutant)
                print(f"line {mutant.lines[0]} survives: {mutant.name}", file=self.output, flush=True)
            else:
                self.kills.update([(mutant.function, killer), (mutant.path, killer)])
        return True

    def passes(self, index):
        self.failed = False
        self.items[index].ihook.pytest_runtest_protocol(item=self.items[index], nextitem=None)
        return not self.failed

    def trace(self, indices):
        """For each test that is quick enough, its time and the lines that it executes."""
        files, found = {str(each.path) for each in self.chosen}, {}

        def on_line(frame, event, argument):
            lines.add((frame.f_code.co_filename, frame.f_lineno))
            return on_line

        for index in indices:
            lines, start = set(), time.process_time()
            sys.settrace(lambda frame, *_: on_line if frame.f_code.co_filename in files else None)
            passed = self.passes(index)
            sys.settrace(None)
            if not passed:
                print(f"left out, since it fails as it is: {self.items[index].nodeid}", file=self.output, flush=True)
            elif (seconds := time.process_time() - start) < SLOWEST_TEST:
                found[index] = seconds, lines
        return found

    def first_to_fail(self, mutant):
        mutants.apply(mutant, self.functions)
        changed = {(str(mutant.path), line) for line in mutant.lines}
        covering = [index for index, (_, lines) in self.traces.items() if changed & lines]
        in_file = collections.Counter()

        def promise(index):
            """Of one test's many cases, the later ones come after other tests."""
            in_file[test := self.items[index].originalname] += 1
            return -self.kills[mutant.function, index], self.traces[index][0] * in_file[test] / (
                1 + self.kills[mutant.path, index]
            )

        for index in sorted(covering, key=promise):
            signal.alarm(HANGING)
            if not self.passes(index):
                return index
        return "none"


def in_forks(function, arguments):
    """Each argument with its result, which is ``None`` if the process hung or crashed."""
    context, waiting, running = multiprocessing.get_context("fork"), list(arguments), {}
    while waiting or running:
        while waiting and len(running) < available_cores():
            (ours, theirs), argument = context.Pipe(), waiting.pop(0)
            process = context.Process(target=lambda pipe=theirs, each=argument: pipe.send(function(each)))
            process.start()
            theirs.close()
            running[ours] = argument, process
        for ours in wait(running):
            argument, process = running.pop(ours)
            try:
                result = ours.recv()
            except EOFError:
                if process.join() or process.exitcode > 0:
                    raise SystemExit(f"could not run {argument}") from None
                result = None
            process.join()
            yield argument, result


def all_mutants():
    paths = [path for each in SOURCES for path in sorted((ROOT / "alf_lite").glob(each))]
    return [each for path in paths for each in mutants.mutants_of(path)]


def equivalent_names():
    return [line for line in EQUIVALENT.read_text().splitlines() if line and not line.startswith("#")]


def main(texts):
    everyone, lines = all_mutants(), equivalent_names()
    if stale := set(lines) - {each.name for each in everyone}:
        print(f"{EQUIVALENT.name} lists mutants that do not exist:", *sorted(stale), sep="\n")
    chosen = [each for each in everyone if not texts or any(text in each.name for text in texts)]
    plugin = Plugin([each for each in chosen if each.name not in lines])
    options = "-m", "not slow", "-p", "no:terminal", "-p", "no:cacheprovider", "-o", "addopts=--import-mode=importlib"
    status = pytest.main([*options, "-k", NOT_LEARNING, *(str(ROOT / "tests" / each) for each in TESTS)], [plugin])
    if status:
        return status
    caught, equivalent = len(plugin.chosen) - len(plugin.survivors), len(chosen) - len(plugin.chosen)
    print(f"Of {len(chosen)} mutants, {caught} were caught and {equivalent} are equivalent.")
    return bool(stale or plugin.survivors)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
