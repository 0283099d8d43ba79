"""Environments in which an episode makes one choice for each node, and is paid the score of the result."""

import functools
import hashlib
import inspect
import json
import logging
import math
import queue
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import gin
import gymnasium as gym
import numpy as np
import torch
from torch import nn

from alf_lite import context
from alf_lite.config import gin_state
from alf_lite.config.arguments import Count, Size, checked, configurable
from alf_lite.config.portable_call import PortableCall
from alf_lite.data_structures import ACTION_MASK
from alf_lite.distributed.ray import Placement
from alf_lite.errors import UserError, WorkerLostError, import_extra
from alf_lite.system import worker
from alf_lite.system.files import write_atomically
from alf_lite.system.seeds import ForkedGenerators
from alf_lite.system.worker import RestartingWorker

Architecture = dict[str, Any]
Evaluator = Callable[[Architecture], float]
#: ``{"architecture": ..., "score": number or None, "error": text or None}``
Outcome = dict[str, Any]

_BEST_KEPT = 10
_PLAIN = int | float | str
_LINE_START = b'{"architecture": '
_NORMS = {"none": nn.Identity, "batch": nn.BatchNorm1d, "layer": nn.LayerNorm}
_ACTIVATIONS = {"sigmoid": nn.Sigmoid, "tanh": nn.Tanh, "relu": nn.ReLU, "gelu": nn.GELU}
_LAYERS, _TRAINING_IMAGES, _BATCH = 3, 1000, 100

_log = logging.getLogger(__name__)


@configurable
class DigitsEvaluator:
    """Validation accuracy of a small dense network after a short training, less a price for its size.

    The data are the UCI handwritten digits (Alpaydin and Kaynak, 1998) that ship with scikit-learn: 1,000
    images to train on and 797 to validate on. A score depends on the architecture alone.

    Args:
        epochs: passes over the training images.
        price_per_parameter: taken off the accuracy.
    """

    def __init__(self, epochs: Size = 4, price_per_parameter: float = 1e-5) -> None:
        images, labels = import_extra("sklearn.datasets", "digits").load_digits(return_X_y=True)
        order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
        self._images, self._labels = torch.tensor(images / 8 - 1).float()[order], torch.tensor(labels)[order]
        self._epochs, self._price = epochs, price_per_parameter
        choices = {"width": [0, 8, 16, 32, 64], "norm": list(_NORMS), "activation": list(_ACTIVATIONS)}
        #: A width of 0 leaves its layer out.
        self.search_space = {f"{part}_{layer}": each for layer in range(_LAYERS) for part, each in choices.items()}

    def __call__(self, architecture: dict[str, Any]) -> float:
        torch.manual_seed(0)
        network, inputs = nn.Sequential(), self._images.shape[1]
        for layer in range(_LAYERS):
            if width := architecture[f"width_{layer}"]:
                norm, activation = architecture[f"norm_{layer}"], architecture[f"activation_{layer}"]
                network.extend([nn.Linear(inputs, width), _NORMS[norm](width), _ACTIVATIONS[activation]()])
                inputs = width
        network.append(nn.Linear(inputs, 10))
        optimizer = torch.optim.Adam(network.parameters(), 1e-2, fused=True)
        for _ in range(self._epochs):
            for batch in torch.randperm(_TRAINING_IMAGES).split(_BATCH):
                optimizer.zero_grad()
                nn.functional.cross_entropy(network(self._images[batch]), self._labels[batch]).backward()
                optimizer.step()
        with torch.no_grad():
            right = network.eval()(self._images[_TRAINING_IMAGES:]).argmax(1) == self._labels[_TRAINING_IMAGES:]
        return float(right.float().mean()) - self._price * sum(each.numel() for each in network.parameters())


class Evaluations:
    """With a folder, the cache is its ``evaluations.jsonl``, which collectors and resumed runs share."""

    def __init__(self, evaluator: Evaluator, num_workers: int, placement: Placement) -> None:
        self._judge = judge = functools.partial(_judged, evaluator)
        self._builder = PortableCall(lambda: judge) if num_workers else None
        self._count, self._placement = num_workers, placement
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
        outcomes = self._in_workers(new) if self._count and new else list(map(self._judge, new))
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
                file.writelines(f"{json.dumps(each | {'evaluator': self._evaluator})}\n".encode() for each in outcomes)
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
                return worker.call("__call__", architecture)
            except WorkerLostError as error:
                return {"architecture": architecture, "score": None, "error": str(error)}
        finally:
            self._idle.put(worker)


def _judged(evaluator: Evaluator, architecture: Architecture) -> Outcome:
    try:
        # It may be called from within an unroll, which records no gradients and has its own random stream.
        with ForkedGenerators(), torch.enable_grad():
            score = float(evaluator(dict(architecture)))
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


@configurable
class ArchitectureSearchEnv(gym.vector.VectorEnv[Any, Any, Any]):
    """A batch of searches in step, so that their evaluations can run at the same time.

    It observes the node to decide and the last choice. To see more, a controller needs an RNN or ``observe_choices``.

    Args:
        num_envs: the searches in the batch.
        search_space: for each node's name, its operations: numbers, strings or lists of those.
            By default the evaluator's ``search_space``.
        evaluator: from ``{node: operation}`` to a score; higher is better.
        reward_every_step: also score unfinished architectures, with the first operation at each node
            still open, and pay the change. The return is the final score either way.
        failure_score: counts for an evaluation that raised, died or gave no finite number.
        num_evaluators: workers that evaluate; 0 evaluates in this process.
        on_ray, ray_address, ray_cpus: make those workers Ray actors, as for ``Collectors``.
        output_dir: for ``evaluations.jsonl`` and ``best_architectures.json``; by default the run's folder.
        observe_choices: also observe, as ``choices``, the operation at each node, or -1 where it is still open.
    """

    metadata = {"autoreset_mode": gym.vector.AutoresetMode.NEXT_STEP}  # noqa: RUF012

    def __init__(
        self,
        num_envs: int = 1,
        search_space: Mapping[str, Sequence[Any]] | None = None,
        evaluator: Evaluator | None = None,
        reward_every_step: bool = False,
        failure_score: float = 0.0,
        num_evaluators: Count = 0,
        on_ray: bool = False,
        ray_address: str | None = None,
        ray_cpus: float = 0.0,
        output_dir: str | None = None,
        observe_choices: bool = False,
    ) -> None:
        if not callable(evaluator) or isinstance(evaluator, type):
            raise UserError("ArchitectureSearchEnv needs an evaluator: @a_function, or @AClass() with parentheses.")
        self._space = _checked(search_space or getattr(evaluator, "search_space", None))
        placement = Placement(num_evaluators, on_ray, ray_address, ray_cpus)
        count = checked("num_evaluators on Ray", Size, num_evaluators) if placement.on_ray else num_evaluators
        self.evaluations = Evaluations(evaluator, count, placement)
        self.num_envs, self._output_dir, self._warned = num_envs, output_dir, False
        self._every_step, self._failure_score = reward_every_step, failure_score
        sizes = np.array([*map(len, self._space.values()), 1])
        self._masks = (np.arange(sizes.max()) < sizes[:, None]).astype(np.int8)
        self.single_action_space = gym.spaces.Discrete(sizes.max())
        node, last_choice = gym.spaces.Discrete(len(sizes)), gym.spaces.Discrete(sizes.max() + 1, start=-1)
        observed = {"node": node, "last_choice": last_choice, ACTION_MASK: gym.spaces.MultiBinary(int(sizes.max()))}
        self.single_observation_space: Any = gym.spaces.Dict(observed)
        if observe_choices:
            counts = sizes[:-1] + 1
            self.single_observation_space["choices"] = gym.spaces.MultiDiscrete(counts, start=np.full_like(counts, -1))
        self._observes_choices = observe_choices
        self.action_space = gym.vector.utils.batch_space(self.single_action_space, num_envs)
        self.observation_space = gym.vector.utils.batch_space(self.single_observation_space, num_envs)

    def reset(self, *, seed: Any = None, options: Any = None) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
        self._node, self._paid = 0, np.zeros(self.num_envs)
        self._choices = np.zeros((self.num_envs, len(self._space)), np.int64)
        return self._observe(np.full(self.num_envs, -1)), {}

    def step(self, actions: np.ndarray) -> tuple[dict[str, np.ndarray], np.ndarray, np.ndarray, np.ndarray, Any]:
        no, reward = np.zeros(self.num_envs, bool), np.zeros(self.num_envs)
        if self._node == len(self._space):
            return self.reset()[0], reward, no, no, {}
        if not self._masks[self._node, actions].all():
            raise UserError(f"the node {list(self._space)[self._node]!r} has fewer operations; obey its {ACTION_MASK}.")
        self._choices[:, self._node] = actions
        self._node += 1
        ended = self._node == len(self._space)
        if ended or self._every_step:
            scores = self._scores()
            reward, self._paid = scores - self._paid, scores
        return self._observe(np.array(actions)), reward, no | ended, no, {}

    def close_extras(self, **kwargs: Any) -> None:
        self.evaluations.close()

    def _scores(self) -> np.ndarray:
        architectures = [
            {node: operations[choice] for (node, operations), choice in zip(self._space.items(), chosen, strict=True)}
            for chosen in self._choices.tolist()
        ]
        current = context.current()
        if worker.is_serving and current.env is None and not self._output_dir:
            raise UserError(
                "a search in a worker does not know the run folder, and its results would be lost. Set its "
                "output_dir, or use num_evaluators in place of create_environment.num_workers."
            )
        folder = self._output_dir or (current.config.root_dir if current.env is not None else None)
        scores = self.evaluations.scores(architectures, Path(folder) if folder else None)
        if None in scores and not self._warned:
            self._warned = True
            error = next(each["error"] for each in self.evaluations.outcomes.values() if each["error"])
            _log.warning("an evaluation failed: %s. The search goes on; evaluations.jsonl lists all failures.", error)
        return np.array([self._failure_score if score is None else score for score in scores])

    def _observe(self, last_choice: np.ndarray) -> dict[str, np.ndarray]:
        node = np.full(self.num_envs, self._node)
        observation = {"node": node, "last_choice": last_choice, ACTION_MASK: self._masks[node]}
        if self._observes_choices:
            observation["choices"] = np.where(np.arange(len(self._space)) < self._node, self._choices, -1)
        return observation


@configurable
class MathEnv(ArchitectureSearchEnv):
    """Pick each entry of a vector from ``values``, to maximise ``function``.

    The default is ``1 - mean(((x[i] + x[i-1]) - (t[i] + t[i-1]))^2) / 4``, for ``t = 2, -1, 0, 1, -2, ...``
    and with ``x[-1] = t[-1] = 0``. Each entry's best value depends on the one before; the maximum is 1, at ``t``.

    Args:
        num_envs: the searches in the batch.
        size, values: the number of entries, and the choices for each.
        function: from the vector to its score.
    """

    def __init__(
        self,
        num_envs: int = 1,
        size: int = 6,
        values: Sequence[float] = (-2, -1, 0, 1, 2),
        function: Callable[[np.ndarray], float] | None = None,
        **kwargs: Any,
    ) -> None:
        space = {f"x{index}": values for index in range(size)}
        super().__init__(num_envs, space, functools.partial(_of_the_vector, function or _coupled_bowl), **kwargs)


def _of_the_vector(function: Callable[[np.ndarray], float], architecture: Architecture) -> float:
    return function(np.array([*architecture.values()], float))


def _coupled_bowl(vector: np.ndarray) -> float:
    errors = vector - np.resize([2, -1, 0, 1, -2], len(vector))
    return float(1 - np.square(errors + np.append(0, errors[:-1])).mean() / 4)


def _checked(space: Any) -> dict[str, list[Any]]:
    try:
        plain = json.loads(json.dumps(dict(space)))
    except (TypeError, ValueError):
        plain = {}
    if not (plain and all(isinstance(operations, list) and operations for operations in plain.values())):
        raise UserError("a search_space is {node: [operation, ...]}, with numbers, strings or lists as operations.")
    return plain
