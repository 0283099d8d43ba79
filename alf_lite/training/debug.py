"""``check_algorithm``, which is a dry run of every hook, and the search for the first NaN."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from alf_lite import context, nest, specs
from alf_lite.algorithm import Algorithm
from alf_lite.compile import purity
from alf_lite.config.trainer_config import TrainerConfig, changed
from alf_lite.data_structures import TimeStep
from alf_lite.environments.base import Environment
from alf_lite.errors import UserError
from alf_lite.nest import Nest
from alf_lite.networks.modes import without_regularizers
from alf_lite.ops.sequences import select_rows
from alf_lite.sources import Window
from alf_lite.system.seeds import ForkedGenerators, seed_generators
from alf_lite.training.building import build_algorithm
from alf_lite.training.episodes import has_nan
from alf_lite.training.loop import loop_of
from alf_lite.training.own_unroll import after_each_call, are_close, are_equal
from alf_lite.training.rollout import Rollout

_HOOKS = ("transform_timestep", "rollout_step", "preprocess_experience", "train_step", "train_sequence", "calc_loss")
_STEPS, _DRY_ITERATIONS, _ITERATIONS = 8, 4, 12


def check_algorithm(ctor: Callable[..., Algorithm], env: Environment, config: TrainerConfig | None = None) -> list[str]:
    """What is wrong with an algorithm on ``env``, a sentence for each problem; empty if nothing is.

    It acts, plays and trains a new instance for a few steps, and writes nothing. Wrong shapes, dtypes and
    states are named by nest path, as are NaNs and parameters that training leaves without a gradient.
    Where a class declares ``traceable = True``, compiled training must also give what eager training does.
    An error inside the algorithm's own code is raised as it is.

    Args:
        ctor: the algorithm's class, or a function that makes it.
        env: a batch of environments.
        config: how it trains; by default as a plain ``TrainerConfig`` says.
    """
    config = changed(config or TrainerConfig(""), algorithm_ctor=ctor, initial_collect_steps=0, compile=False)
    problems: list[str] = []
    with context.kept():
        algorithm = build_algorithm(config, env)
        for check in (_check_acting, _check_playing, _check_train_step, _check_training):
            try:
                with watching_for_nan(algorithm), without_regularizers(algorithm):
                    problems += check(algorithm, env)
            except UserError as error:
                problems.append(str(error))
        if not problems and any(map(purity.is_declared, algorithm.modules())):
            problems += _compile_problems(config, env)
    return list(dict.fromkeys(problems))


def _check_acting(algorithm: Algorithm, env: Environment, epsilon_greedy: float | None = None) -> list[str]:
    rollout = Rollout(env, algorithm, epsilon_greedy)
    with torch.no_grad():
        for _ in range(_STEPS):
            step = rollout.decide()
            if problems := rollout.problems_with(step.policy_step, strict=True):
                return problems
            rollout.execute(step)
    return []


def _check_playing(algorithm: Algorithm, env: Environment) -> list[str]:
    # A predict_step that only runs rollout_step would repeat that one's problems.
    if type(algorithm).predict_step is Algorithm.predict_step:
        return []
    return _check_acting(algorithm, env, 0.0) or _check_acting(algorithm, env, 1.0)


def _check_train_step(algorithm: Algorithm, env: Environment) -> list[str]:
    if type(algorithm).train_step is Algorithm.train_step:
        return []
    with torch.no_grad():
        experience = algorithm.preprocess_experience(Rollout(env, algorithm).unroll(_STEPS, bootstrap=True).experience)
        step = algorithm.train_step(select_rows(experience, 0), algorithm.get_initial_train_state(env.batch_size))
    found = specs.mismatches(step.state, algorithm.train_state_spec, (env.batch_size,), "state")
    return [f"{algorithm.name}.train_step returned {problem}." for problem in found]


def _check_training(algorithm: Algorithm, env: Environment) -> list[str]:
    spare = {each for part in algorithm.modules() if getattr(part, "is_spare", False) for each in part.parameters()}
    trained = ((name, each) for name, each in algorithm.named_parameters() if each.requires_grad and each not in spare)
    idle = {name: (each, each.detach().clone()) for name, each in trained}
    config = algorithm.config
    assert config is not None
    for _ in range(_DRY_ITERATIONS + Window.of(config, algorithm).rows // config.unroll_length):
        algorithm.train_iter()
        # An update that moves parameters by hand needs no gradient.
        idle = {name: (each, start) for name, (each, start) in idle.items() if each.grad is None and each.equal(start)}
    return [f"{name} got no gradient: no loss that its optimizer follows depends on it." for name in idle]


def _compile_problems(config: TrainerConfig, env: Environment) -> list[str]:
    """Train an eager instance on ``env``, and a compiled one on the same steps with the same random numbers."""
    from alf_lite.compile.backends import without_compiler

    config = changed(config, num_iterations=0, num_env_steps=0, max_seconds=0, collectors=None)
    tape: Any = _Tape(env)
    with ForkedGenerators(), without_compiler():
        if problems := _recomputing_problems(build_algorithm(config, env)):
            return problems
        eager = _trained(changed(config, compile=False), tape)
        tape.rewind()
        compiled = _trained(changed(config, compile="auto"), tape)
    loop: Any = loop_of(compiled)
    but = f"{compiled.name} is declared traceable, but"
    functions = {"its rollout step": loop.rollout.compiled, "its update": loop.learner.compiled}
    if refusals := {name: each.refusal for name, each in functions.items() if each.refusal}:
        return [f"{but} {name} cannot be compiled: {refusal}." for name, refusal in refusals.items()]
    if not config.complete_episodes and (idle := [each.trouble for each in functions.values() if not each.runs]):
        return [f"{but} it never runs compiled: {idle[0]}."]
    found = nest.flatten_with_paths({"action": tape.actions[1], **compiled.state_dict()})
    for (path, own), wanted in zip(found, nest.flatten({"action": tape.actions[0], **eager.state_dict()}), strict=True):
        if not (are_equal(own, wanted, are_close) if torch.is_tensor(own) else own == wanted):
            return [f"{but} compiled and eager training differ in {path}."]
    return []


@torch.no_grad()
def _recomputing_problems(algorithm: Algorithm) -> list[str]:
    """A compiled on-policy update gets its ``train_info`` from ``train_sequence``, and not from the rollout."""
    from alf_lite.training.recomputing import why_not_recomputable

    if not algorithm.is_on_policy() or type(algorithm).train_on is not Algorithm.train_on:
        return []
    with without_regularizers(algorithm):
        steps = Rollout(algorithm.env, algorithm).unroll(_ITERATIONS, bootstrap=True).experience
        reason = why_not_recomputable(algorithm, steps, steps.rollout_info)
    return [f"{algorithm.name} is declared traceable, but {reason}."] if reason else []


def _trained(config: TrainerConfig, env: Environment) -> Algorithm:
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

    def __init__(self, env: Environment) -> None:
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

    def _next(self, take: Callable[[], TimeStep]) -> TimeStep:
        if self._place == len(self._steps):
            with ForkedGenerators():  # The second pass draws nothing for the environment, so the first must not either.
                step = take()
            self._steps.append(nest.map_structure(lambda leaf: leaf.clone() if torch.is_tensor(leaf) else leaf, step))
        self._place += 1
        return self._steps[self._place - 1]


@contextlib.contextmanager
def watching_for_nan(algorithm: Algorithm) -> Iterator[None]:
    """Check each module's output, each hook's result, each gradient, and the weights after each update."""
    with contextlib.ExitStack() as stack:
        for name, module in algorithm.named_modules(prefix=type(algorithm).__name__):
            check = functools.partial(_check, f"the output of {name} ({type(module).__name__})")
            stack.enter_context(module.register_forward_hook(lambda _, inputs, output, check=check: check(output)))
            for hook in _HOOKS if isinstance(module, Algorithm) else ():
                check = functools.partial(_check, f"what {name}.{hook} returned")
                stack.enter_context(after_each_call(module, hook, check))
        check = functools.partial(_check, "the weights after an update", dict(algorithm.named_parameters()))
        stack.enter_context(after_each_call(algorithm, "update", lambda _: check()))
        stack.enter_context(torch.autograd.set_detect_anomaly(True))
        try:
            yield
        except RuntimeError as error:
            if "returned nan values" not in str(error):
                raise
            hint = "The warning above shows the forward call."
            raise UserError(f"NaN first appeared in a gradient. {error} {hint}") from None


def _check(source: str, values: Nest) -> None:
    for path, leaf in nest.flatten_with_paths(values):
        if "env_info" not in path and has_nan(leaf):  # A missing info value is NaN by design.
            raise UserError(f"NaN first appeared in {source}{f', at {path}' if path else ''}.")
