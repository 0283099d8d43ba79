"""Environments in which an episode makes one choice for each node, and is paid the score of the result."""

import functools
import json
import logging
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

from alf_lite.checks.arguments import checked
from alf_lite.checks.errors import UserError
from alf_lite.checks.ranges import Count, Size
from alf_lite.data.steps import ACTION_MASK
from alf_lite.distributed.ray_workers import Placement
from alf_lite.processes import worker
from alf_lite.runtime import run
from alf_lite.settings.declaring import configurable
from alf_lite.tuning.evaluations import Architecture, Evaluations, Evaluator

_log = logging.getLogger(__name__)


@configurable
class ArchitectureSearchEnv(gym.vector.VectorEnv[Any, Any, Any]):
    """A batch of searches in step, so that their evaluations can run at the same time.

    It observes the node to decide and the last choice. To see more, a controller needs memory or ``observe_choices``.

    Args:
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
        self.single_observation_space: Any = gym.spaces.Dict(
            {
                "node": gym.spaces.Discrete(len(sizes)),
                "last_choice": gym.spaces.Discrete(sizes.max() + 1, start=-1),
                ACTION_MASK: gym.spaces.MultiBinary(int(sizes.max())),
            }
        )
        if observe_choices:
            self.single_observation_space["choices"] = gym.spaces.MultiDiscrete(
                sizes[:-1] + 1, start=0 * sizes[:-1] - 1
            )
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
            {node: operations[choice] for (node, operations), choice in zip(self._space.items(), row, strict=True)}
            for row in self._choices.tolist()
        ]
        current = run.current()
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
