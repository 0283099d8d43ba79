"""The part of ``check_algorithm`` that tests a declaration of ``traceable = True``."""

from typing import Any

import torch

from alf_lite.algorithms.algorithm import Algorithm, training_engine_of
from alf_lite.algorithms.building import build_algorithm
from alf_lite.capture.backends import without_compiler
from alf_lite.data import nest
from alf_lite.data.nest import Nest
from alf_lite.data.steps import TimeStep
from alf_lite.engine.captured_collector import CapturedCollector
from alf_lite.engine.collector import Collector
from alf_lite.networks.modes import steady
from alf_lite.ops import tensors
from alf_lite.processes.generators import Generators
from alf_lite.processes.seeds import seed_generators
from alf_lite.settings.trainer_config import TrainerConfig, changed
from alf_lite.sources import Window

_ITERATIONS = 12


def replay_problems(config: TrainerConfig, env: Any) -> list[str]:
    """Train an eager instance on ``env``, and a captured one on the same steps with the same random numbers."""
    config = changed(config, num_iterations=0, num_env_steps=0, max_seconds=0, collectors=None)
    tape = _Tape(env)
    with Generators(), without_compiler():
        if problems := _recomputing_problems(build_algorithm(config, env)):
            return problems
        eager = _trained(changed(config, compile=False), tape)
        tape.rewind()
        captured = _trained(changed(config, compile="auto"), tape)
    engine, claim = training_engine_of(captured), f"{captured.name} is declared traceable, but"
    collector = engine.local.collector
    assert isinstance(collector, CapturedCollector)
    programs = {"its rollout step": collector.program, "its update": engine.learner.program}
    if problems := [
        f"{claim} {name} cannot be captured: {each.refusal}." for name, each in programs.items() if each.refusal
    ]:
        return problems
    if not config.complete_episodes and (idle := [each.trouble for each in programs.values() if not each.replays]):
        return [f"{claim} it is never replayed: {idle[0]}."]
    found = nest.flatten_with_paths({"action": tape.actions[1], **captured.state_dict()})
    for (path, own), wanted in zip(found, nest.flatten({"action": tape.actions[0], **eager.state_dict()}), strict=True):
        if not _are_close(own, wanted):
            return [f"{claim} captured and eager training differ in {path}."]
    return []


@torch.no_grad()
def _recomputing_problems(algorithm: Algorithm) -> list[str]:
    """A captured on-policy update gets its ``train_info`` from ``train_sequence``, and not from the rollout."""
    if not algorithm.is_on_policy() or type(algorithm).train_on is not Algorithm.train_on:
        return []
    with steady(algorithm):
        rows = Collector(algorithm.env, algorithm).unroll(_ITERATIONS, bootstrap=True).experience
        again = algorithm.train_sequence(rows, algorithm.get_stored_train_state(rows))
    first, second = (tensors.take_apart(each)[0] for each in (rows.rollout_info, again))
    if len(first) == len(second) and all(map(_are_close, first, second)):
        return []
    return [
        f"{algorithm.name} is declared traceable, but train_sequence does not give the rollout's info again. If that "
        "depends on the sampled action, define a train_step that reads experience.action."
    ]


def _are_close(first: Any, second: Any) -> bool:
    if not isinstance(first, torch.Tensor):
        return first == second
    return first.shape == second.shape and torch.allclose(first.float(), second.float(), 1e-3, 1e-3)


def _trained(config: TrainerConfig, env: Any) -> Algorithm:
    seed_generators(0)
    algorithm = build_algorithm(config, env)
    # Schedules run their whole course.
    config.num_iterations = _ITERATIONS + Window.of(config, algorithm).rows // config.unroll_length
    training_engine_of(algorithm).local.needs_graph = lambda: config.complete_episodes  # As when it is captured.
    for _ in range(config.num_iterations):
        algorithm.train_iter()
    return algorithm


class _Tape:
    """A batch that keeps its steps and, once rewound, gives them again whatever the actions are."""

    def __init__(self, env: Any) -> None:
        self._env, self._steps, self._place = env, list[TimeStep](), 0
        #: The actions of each pass.
        self.actions: list[list[Nest]] = [[]]

    def __getattr__(self, name: str) -> Any:
        return getattr(self._env, name)

    def rewind(self) -> None:
        self._place = 0
        self.actions.append([])

    def reset(self) -> TimeStep:
        return self._next(self._env.reset)

    def step(self, action: Nest) -> TimeStep:
        self.actions[-1].append(nest.map_structure(torch.clone, action))
        return self._next(lambda: self._env.step(action))

    def _next(self, take: Any) -> TimeStep:
        if self._place == len(self._steps):
            with Generators():  # The second pass draws nothing for the environment, so the first must not either.
                step = take()
            self._steps.append(nest.map_structure(lambda leaf: leaf.clone() if torch.is_tensor(leaf) else leaf, step))
        self._place += 1
        return self._steps[self._place - 1]
