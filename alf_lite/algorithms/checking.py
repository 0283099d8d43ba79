"""``check_algorithm``: a dry run of every hook."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch

from alf_lite.algorithms.algorithm import Algorithm
from alf_lite.algorithms.building import build_algorithm
from alf_lite.algorithms.checking_capture import replay_problems
from alf_lite.capture import traceable
from alf_lite.checks.errors import UserError
from alf_lite.data import specs
from alf_lite.engine.collector import Collector
from alf_lite.engine.debugging import watching_for_nan
from alf_lite.networks.modes import steady
from alf_lite.ops.sequences import select_rows
from alf_lite.runtime import run
from alf_lite.settings.trainer_config import TrainerConfig
from alf_lite.sources import Window

_STEPS = 8
_ITERATIONS = 4


def check_algorithm(ctor: Callable[..., Algorithm], env: Any, config: TrainerConfig | None = None) -> list[str]:
    """What is wrong with an algorithm on ``env``, a sentence for each problem; empty if nothing is.

    It acts, plays and trains a new instance for a few steps, and writes nothing. Wrong shapes, dtypes and
    states are named by nest path, as are NaNs and parameters that training leaves without a gradient.
    Where a class declares ``traceable = True``, captured training must also give what eager training does.
    An error inside the algorithm's own code is raised as it is.

    Args:
        ctor: the algorithm's class, or a function that makes it.
    """
    config = dataclasses.replace(
        config or TrainerConfig(""), algorithm_ctor=ctor, initial_collect_steps=0, compile=False
    )
    problems: list[str] = []
    with run.kept():
        algorithm = build_algorithm(config, env)
        for check in (_check_acting, _check_playing, _check_train_step, _check_training):
            try:
                with watching_for_nan(algorithm), steady(algorithm):
                    problems += check(algorithm, env)
            except UserError as error:
                problems.append(str(error))
        if not problems and any(map(traceable.is_declared, algorithm.modules())):
            problems += replay_problems(config, env)
    return list(dict.fromkeys(problems))


def _check_acting(algorithm: Algorithm, env: Any, epsilon_greedy: float | None = None) -> list[str]:
    collector = Collector(env, algorithm, epsilon_greedy)
    with torch.no_grad():
        for _ in range(_STEPS):
            row = collector.decide()
            if problems := collector.problems_with(row.policy_step, strict=True):
                return problems
            collector.execute(row)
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
        experience = algorithm.preprocess_experience(
            Collector(env, algorithm).unroll(_STEPS, bootstrap=True).experience
        )
        step = algorithm.train_step(select_rows(experience, 0), algorithm.get_initial_train_state(env.batch_size))
    found = specs.mismatches(step.state, algorithm.train_state_spec, (env.batch_size,), "state")
    return [f"{algorithm.name}.train_step returned {problem}." for problem in found]


def _check_training(algorithm: Algorithm, env: Any) -> list[str]:
    idle = {name: (each, each.detach().clone()) for name, each in algorithm.named_parameters() if each.requires_grad}
    config = algorithm.config
    assert config is not None
    for _ in range(_ITERATIONS + Window.of(config, algorithm).rows // config.unroll_length):
        algorithm.train_iter()
        # An update that moves parameters by hand needs no gradient.
        idle = {name: (each, start) for name, (each, start) in idle.items() if each.grad is None and each.equal(start)}
    return [f"{name} got no gradient: no loss that its optimizer follows depends on it." for name in idle]
