"""``TrainerConfig``: what to train, for how long, and in what batches."""

import copy
import dataclasses
import math
import numbers
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

import gin

from alf_lite.checks.errors import UserError, did_you_mean
from alf_lite.checks.numbers import whole_number

#: The name of a run folder's conf, and the binding in it that holds the seed.
CONFIG_FILE = "config.gin"
SEED = "TrainerConfig.random_seed"
#: Where a run goes that is given no folder.
RUNS = Path("runs")

_AT_LEAST_ONE = {
    "unroll_length",
    "mini_batch_length",
    "mini_batch_size",
    "num_updates_per_train_iter",
    "replay_buffer_length",
    "eval_interval",
    "num_eval_episodes",
    "num_eval_envs",
    "num_checkpoints",
    "summary_interval",
}
_AT_MOST_ONE = {"epsilon_greedy", "demonstration_share"}


class _KnowsWhatWasGiven:
    __slots__ = ("_given",)  # A slot keeps it out of vars(config), which holds the settings alone.
    _given: frozenset[str]

    def __new__(cls, *arguments: Any, **named: Any) -> Self:
        # This runs before gin adds its bindings, so it sees what Python code gave, which the run must record.
        config = super().__new__(cls)
        config._given = frozenset([*list(TrainerConfig.__dataclass_fields__)[: len(arguments)], *named])
        return config


@gin.configurable(module="alf_lite.config")
@dataclasses.dataclass
class TrainerConfig(_KnowsWhatWasGiven):
    """The settings of a run, checked whenever one is set. docs/confs.md describes each."""

    root_dir: str | None
    algorithm_ctor: Callable[..., Any] | None = None
    data_transformer_ctor: Any = None
    random_seed: int | None = None
    device: str = "auto"
    num_threads: int = 1
    num_envs: int | None = None
    compile: bool = False
    debug: bool = False
    collectors: Any = None
    data_parallel: bool = False

    num_iterations: int = 0
    num_env_steps: int = 0
    max_seconds: float = 0.0

    unroll_length: int = 8
    complete_episodes: bool = False
    mini_batch_length: int | None = None
    mini_batch_size: int | None = None
    burn_in_length: int = 0
    num_updates_per_train_iter: int = 4
    whole_replay_buffer_training: bool = True
    clear_replay_buffer: bool = True
    use_rollout_state: bool = True

    initial_collect_steps: int = 0
    replay_buffer_length: int = 1024
    max_replay_ratio: float = 0.0
    replay_device: str | None = None
    priority_replay: bool = False
    priority_replay_alpha: float = 0.6
    priority_replay_beta: Any = 0.4
    hindsight: Any = None
    demonstrations: str | None = None
    demonstration_share: float = 0.25

    evaluate: bool = False
    eval_interval: int = 10
    num_eval_episodes: int = 10
    num_eval_envs: int = 1
    epsilon_greedy: float = 0.0

    num_checkpoints: int = 10
    keep_checkpoints: int = 0
    checkpoint_seconds: float = 180.0
    summary_interval: int = 50
    debug_summaries: bool = False
    summarize_grads_and_vars: bool = False
    summarize_action_distributions: bool = False
    save_trajectories: bool = False
    save_trajectory_infos: bool = False

    callbacks: Any = ()
    environment_ctor: Any = None
    batch_source: Any = None
    dataset: str | None = None
    init_from: str | None = None
    keep_best: bool | str = False

    def __setattr__(self, name: str, value: Any) -> None:
        fields = self.__dataclass_fields__
        if name == "_given":
            return super().__setattr__(name, value)
        if name not in fields:
            raise UserError(f"TrainerConfig has no field {name!r}.{did_you_mean(name, fields)}")
        if name in vars(self):
            self._given |= {name}
        super().__setattr__(name, _checked(name, fields[name].type, value))


def given_in_python(config: TrainerConfig) -> frozenset[str]:
    """The fields that were passed or assigned, and so did not come from gin or from their defaults."""
    return config._given


def changed(config: TrainerConfig, **changes: Any) -> TrainerConfig:
    """A copy with other values. Unlike ``dataclasses.replace``, it has gin build nothing again."""
    config = copy.copy(config)
    for name, value in changes.items():
        setattr(config, name, value)
    return config


def default_config() -> TrainerConfig:
    """A config with no folder, which takes nothing from gin."""
    defaults: list[Any] = [field.default for field in dataclasses.fields(TrainerConfig)[1:]]
    return TrainerConfig(None, *defaults)


def _checked(name: str, kind: Any, value: Any) -> Any:
    label = f"TrainerConfig.{name}"
    if value is None and kind in (int | None, str | None):
        return None
    if kind in (int, int | None):
        return whole_number(label, value, minimum=int(name in _AT_LEAST_ONE))
    if kind is float:
        top = 1 if name in _AT_MOST_ONE else math.inf
        if not isinstance(value, numbers.Real) or not 0 <= float(value) <= top:
            raise UserError(f"{label} must be a number from 0 to {top}, not {value!r}.")
        return float(value)
    if kind is bool and value not in (True, False):
        raise UserError(f"{label} must be True or False, not {value!r}.")
    if kind in (str, str | None):
        if not isinstance(value, str | os.PathLike):
            raise UserError(f"{label} must be a string, not {value!r}.")
        return os.path.expanduser(value)
    if name == "algorithm_ctor" and not (value is None or _is_constructor(value)):
        raise UserError(f"{label} must be a constructor, such as @PPOAlgorithm without parentheses.")
    if name == "keep_best" and not isinstance(value, bool | str):
        raise UserError(f"{label} must be True, False or the name of a metric, not {value!r}.")
    if name == "collectors" and isinstance(value, type | int | str):
        raise UserError(f"{label} must be made by @Collectors(), with the parentheses, not {value!r}.")
    return value


def _is_constructor(value: Any) -> bool:
    return callable(value) and (isinstance(value, type) or not hasattr(value, "rollout_step"))
