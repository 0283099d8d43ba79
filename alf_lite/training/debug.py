"""``check_algorithm``, which is a dry run of every hook, and the search for the first NaN."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from alf_lite import context, nest, specs
from alf_lite.algorithm import Algorithm
from alf_lite.compile import snapshot
from alf_lite.config.trainer_config import TrainerConfig, changed
from alf_lite.data_structures import TimeStep
from alf_lite.errors import UserError
from alf_lite.nest import Nest
from alf_lite.networks.modes import without_regularizers
from alf_lite.ops import tensors
from alf_lite.ops.sequences import select_rows
from alf_lite.sources import Window
from alf_lite.system.seeds import ForkedGenerators, seed_generators
from alf_lite.training.building import build_algorithm
from alf_lite.training.loop import loop_of
from alf_lite.training.own_unroll import after_each_call
from alf_lite.training.rollout import Rollout

_HOOKS = ("transform_timestep", "rollout_step", "preprocess_experience", "train_step", "train_sequence", "calc_loss")


@contextlib.contextmanager
def watching_for_nan(algorithm: nn.Module) -> Iterator[None]:
    """Check each module's output, each hook's result, each gradient, and the weights after each update."""
    with contextlib.ExitStack() as stack:
        for name, module in algorithm.named_modules(prefix=type(algorithm).__name__):
            check = functools.partial(_check, f"the output of {name} ({type(module).__name__})")
            stack.enter_context(
                module.register_forward_hook(lambda _module, _inputs, output, check=check: check(output))
            )
            if hasattr(module, "rollout_step"):
                for hook in _HOOKS:
                    stack.enter_context(
                        after_each_call(module, hook, functools.partial(_check, f"what {name}.{hook} returned"))
                    )
        weights = dict(algorithm.named_parameters())
        stack.enter_context(
            after_each_call(algorithm, "update", lambda _: _check("the weights after an update", weights))
        )
        stack.enter_context(torch.autograd.set_detect_anomaly(True))
        try:
            yield
        except RuntimeError as error:
            if "returned nan values" not in str(error):
                raise
            raise UserError(
                f"NaN first appeared in a gradient. {error} The warning above shows the forward call."
            ) from None


def _check(source: str, values: Nest) -> None:
    for path, leaf in nest.flatten_with_paths(values):
        # A missing info value is NaN by design.
        checked = isinstance(leaf, torch.Tensor | torch.distributions.Distribution) and "env_info" not in path
        if checked and any(part.isnan().any() for part in tensors.take_apart(leaf)[0]):
            raise UserError(f"NaN first appeared in {source}{f', at {path}' if path else ''}.")


_ITERATIONS = 12


def compile_problems(config: TrainerConfig, env: Any) -> list[str]:
    """Train an eager instance on ``env``, and a compiled one on the same steps with the same random numbers."""
    from alf_lite.compile.backends import without_compiler

    config = changed(config, num_iterations=0, num_env_steps=0, max_seconds=0, collectors=None)
    tape = _Tape(env)
    with ForkedGenerators(), without_compiler():
        if problems := _recomputing_problems(build_algorithm(config, env)):
            return problems
        eager = _trained(changed(config, compile=False), tape)
        tape.rewind()
        compiled = _trained(changed(config, compile="auto"), tape)
    loop: Any = loop_of(compiled)
    claim = f"{compiled.name} is declared traceable, but"
    functions = {"its rollout step": loop.rollout.compiled, "its update": loop.learner.compiled}
    if problems := [
        f"{claim} {name} cannot be compiled: {each.refusal}." for name, each in functions.items() if each.refusal
    ]:
        return problems
    if not config.complete_episodes and (idle := [each.trouble for each in functions.values() if not each.runs]):
        return [f"{claim} it never runs compiled: {idle[0]}."]
    found = nest.flatten_with_paths({"action": tape.actions[1], **compiled.state_dict()})
    for (path, own), wanted in zip(found, nest.flatten({"action": tape.actions[0], **eager.state_dict()}), strict=True):
        if not _are_close(own, wanted):
            return [f"{claim} compiled and eager training differ in {path}."]
    return []


@torch.no_grad()
def _recomputing_problems(algorithm: Algorithm) -> list[str]:
    """A compiled on-policy update gets its ``train_info`` from ``train_sequence``, and not from the rollout."""
    if not algorithm.is_on_policy() or type(algorithm).train_on is not Algorithm.train_on:
        return []
    with without_regularizers(algorithm):
        rows = Rollout(algorithm.env, algorithm).unroll(_ITERATIONS, bootstrap=True).experience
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
    loop_of(algorithm).build().learner.always_recomputes |= not config.complete_episodes  # As when it is compiled.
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
            with ForkedGenerators():  # The second pass draws nothing for the environment, so the first must not either.
                step = take()
            self._steps.append(nest.map_structure(lambda leaf: leaf.clone() if torch.is_tensor(leaf) else leaf, step))
        self._place += 1
        return self._steps[self._place - 1]


_STEPS, _DRY_ITERATIONS = 8, 4


def check_algorithm(ctor: Callable[..., Algorithm], env: Any, config: TrainerConfig | None = None) -> list[str]:
    """What is wrong with an algorithm on ``env``, a sentence for each problem; empty if nothing is.

    It acts, plays and trains a new instance for a few steps, and writes nothing. Wrong shapes, dtypes and
    states are named by nest path, as are NaNs and parameters that training leaves without a gradient.
    Where a class declares ``traceable = True``, compiled training must also give what eager training does.
    An error inside the algorithm's own code is raised as it is.

    Args:
        ctor: the algorithm's class, or a function that makes it.
    """
    config = dataclasses.replace(
        config or TrainerConfig(""), algorithm_ctor=ctor, initial_collect_steps=0, compile=False
    )
    problems: list[str] = []
    with context.kept():
        algorithm = build_algorithm(config, env)
        for check in (_check_acting, _check_playing, _check_train_step, _check_training):
            try:
                with watching_for_nan(algorithm), without_regularizers(algorithm):
                    problems += check(algorithm, env)
            except UserError as error:
                problems.append(str(error))
        if not problems and any(map(snapshot.is_declared, algorithm.modules())):
            problems += compile_problems(config, env)
    return list(dict.fromkeys(problems))


def _check_acting(algorithm: Algorithm, env: Any, epsilon_greedy: float | None = None) -> list[str]:
    rollout = Rollout(env, algorithm, epsilon_greedy)
    with torch.no_grad():
        for _ in range(_STEPS):
            row = rollout.decide()
            if problems := rollout.problems_with(row.policy_step, strict=True):
                return problems
            rollout.execute(row)
    return []


def _check_playing(algorithm: Algorithm, env: Any) -> list[str]:
    # A predict_step that only runs rollout_step would repeat that one's problems.
    if type(algorithm).predict_step is Algorithm.predict_step:
        return []
    return _check_acting(algorithm, env, 0.0) or _check_acting(algorithm, env, 1.0)


def _check_train_step(algorithm: Algorithm, env: Any) -> list[str]:
    if type(algorithm).train_step is Algorithm.train_step:
        return []
    with torch.no_grad():
        experience = algorithm.preprocess_experience(Rollout(env, algorithm).unroll(_STEPS, bootstrap=True).experience)
        step = algorithm.train_step(select_rows(experience, 0), algorithm.get_initial_train_state(env.batch_size))
    found = specs.mismatches(step.state, algorithm.train_state_spec, (env.batch_size,), "state")
    return [f"{algorithm.name}.train_step returned {problem}." for problem in found]


def _check_training(algorithm: Algorithm, env: Any) -> list[str]:
    idle = {name: (each, each.detach().clone()) for name, each in algorithm.named_parameters() if each.requires_grad}
    config = algorithm.config
    assert config is not None
    for _ in range(_DRY_ITERATIONS + Window.of(config, algorithm).rows // config.unroll_length):
        algorithm.train_iter()
        # An update that moves parameters by hand needs no gradient.
        idle = {name: (each, start) for name, (each, start) in idle.items() if each.grad is None and each.equal(start)}
    return [f"{name} got no gradient: no loss that its optimizer follows depends on it." for name in idle]
