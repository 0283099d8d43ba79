"""``Evaluations``: scores of architectures, each computed once, here or in workers."""

import functools
import hashlib
import inspect
import json
import math
import queue
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import gin
import torch

from alf_lite.checks.errors import UserError, WorkerLostError
from alf_lite.distributed.ray_workers import Placement
from alf_lite.processes.generators import Generators
from alf_lite.processes.restarting import RestartingWorker
from alf_lite.settings import gin_state
from alf_lite.settings.portable_call import PortableCall
from alf_lite.storage.run_folder import write_atomically

Architecture = dict[str, Any]
Evaluator = Callable[[Architecture], float]
#: ``{"architecture": ..., "score": number or None, "error": text or None}``
Outcome = dict[str, Any]

_BEST_KEPT = 10
_PLAIN = int | float | str
_LINE_START = b'{"architecture": '


class Evaluations:
    """With a folder, the cache is its ``evaluations.jsonl``, which collectors and resumed runs share."""

    def __init__(self, evaluator: Evaluator, num_workers: int, placement: Placement) -> None:
        self._local, self._count, self._placement = _Judge(evaluator), num_workers, placement
        self._builder = PortableCall(lambda: _Judge(evaluator)) if num_workers else None
        self._idle: queue.SimpleQueue[RestartingWorker] = queue.SimpleQueue()
        self._workers: list[RestartingWorker] = []
        self._read_up_to = 0
        self._evaluator = hashlib.sha256(_described(evaluator).encode()).hexdigest()[:12]
        self.outcomes: dict[str, Outcome] = {}

    def scores(self, architectures: Sequence[Architecture], folder: Path | None) -> list[float | None]:
        """``None`` where the evaluation failed."""
        keys = [_key(each) for each in architectures]
        if folder and not self.outcomes.keys() >= set(keys):
            self._exchange(folder, [])
        new = [each for key, each in dict(zip(keys, architectures, strict=True)).items() if key not in self.outcomes]
        outcomes = self._in_workers(new) if self._count and new else [self._local.judge(each) for each in new]
        self.outcomes.update({_key(each["architecture"]): each for each in outcomes})
        if folder and outcomes:
            self._exchange(folder, outcomes)
        return [self.outcomes[key]["score"] for key in keys]

    def best(self) -> list[Outcome]:
        scored = (each for each in self.outcomes.values() if each["score"] is not None)
        return sorted(scored, key=lambda each: -each["score"])[:_BEST_KEPT]

    def close(self) -> None:
        while self._workers:
            self._workers.pop().close()

    def _exchange(self, folder: Path, outcomes: list[Outcome]) -> None:
        """Take in what others have written, then add ours."""
        import fcntl  # Only Unix has it.

        folder.mkdir(parents=True, exist_ok=True)
        cache, ranking = folder / "evaluations.jsonl", folder / "best_architectures.json"
        for path in (cache, ranking):
            if path.is_symlink() or (path.exists() and not cache.exists()):
                raise UserError(f"no search wrote {path}, and this one would change it. Move it away.")
        with cache.open("a+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            file.seek(self._read_up_to)
            for line in file.readlines():
                if not line.endswith(b"\n") and line.startswith(_LINE_START[: len(line)]):
                    break  # A crash cut it short, and it is dropped.
                try:
                    outcome = json.loads(line)
                    # Another's failure may have been fixed since.
                    has_score = outcome["score"] is not None and math.isfinite(outcome["score"])
                    if has_score and outcome.get("evaluator", self._evaluator) == self._evaluator:
                        self.outcomes.setdefault(_key(outcome["architecture"]), outcome)
                except (ValueError, KeyError, TypeError):
                    raise UserError(f"{file.name} has a line that no search wrote. Fix it or move it away.") from None
                self._read_up_to += len(line)
            if outcomes:
                file.truncate(self._read_up_to)
                file.write(
                    "".join(json.dumps({**each, "evaluator": self._evaluator}) + "\n" for each in outcomes).encode()
                )
                best = [{"score": each["score"], "architecture": each["architecture"]} for each in self.best()]
                write_atomically(ranking, json.dumps(best, indent=1))

    def _in_workers(self, architectures: list[Architecture]) -> list[Outcome]:
        assert self._builder
        while len(self._workers) < self._count:
            self._workers.append(RestartingWorker(lambda: self._placement.start("an evaluator"), self._builder))
            self._idle.put(self._workers[-1])
        with ThreadPoolExecutor(self._count) as pool:
            return list(pool.map(self._in_a_worker, architectures))

    def _in_a_worker(self, architecture: Architecture) -> Outcome:
        worker = self._idle.get()
        try:
            worker.call()  # A worker that cannot even start says nothing about the architecture.
            try:
                return worker.call("judge", architecture)
            except WorkerLostError as error:
                return {"architecture": architecture, "score": None, "error": str(error)}
        finally:
            self._idle.put(worker)


class _Judge:
    def __init__(self, evaluator: Evaluator) -> None:
        self._evaluator = evaluator

    def judge(self, architecture: Architecture) -> Outcome:
        try:
            # It may be called from within an unroll, which records no gradients and has its own random stream.
            with Generators(), torch.enable_grad():
                score = float(self._evaluator(dict(architecture)))
            if not math.isfinite(score):
                raise ValueError(f"the score is {score}")
        except Exception as error:
            return {"architecture": architecture, "score": None, "error": repr(error)}
        return {"architecture": architecture, "score": score, "error": None}


def _described(evaluator: Any) -> str:
    """Its name and plain settings, so that the cache never answers with another evaluator's scores."""
    if isinstance(evaluator, functools.partial):
        parts = (evaluator.func, *evaluator.args, *sorted(evaluator.keywords.items()))
    elif isinstance(evaluator, list | tuple):
        parts = tuple(evaluator)
    elif isinstance(evaluator, _PLAIN):
        return repr(evaluator)
    elif inspect.isroutine(evaluator):
        settings = gin.get_bindings(evaluator, resolve_references=False) if gin_state.is_wrapper(evaluator) else {}
        return f"{evaluator.__qualname__}{sorted(settings.items())}"
    else:
        plain = {name: each for name, each in getattr(evaluator, "__dict__", {}).items() if isinstance(each, _PLAIN)}
        return f"{type(evaluator).__qualname__}{sorted(plain.items())}"
    return str([*map(_described, parts)])


def _key(architecture: Architecture) -> str:
    return json.dumps(architecture, sort_keys=True)
