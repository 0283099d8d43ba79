"""``TrainerConfig``: what to train, for how long, and in what batches."""

import copy
import dataclasses
import math
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Self

import gin

from alf_lite.checks.arguments import checked
from alf_lite.checks.errors import UserError, did_you_mean
from alf_lite.checks.ranges import Count, Kind, NonNegative, Range, Share, ShareSchedule, Size, instance_with, one_of

#: The name of a run folder's conf, and the binding in it that holds the seed.
CONFIG_FILE = "config.gin"
SEED = "TrainerConfig.random_seed"
#: Where a run goes that is given no folder.
RUNS = Path("runs")
#: docs/run-folder.md says how the versions differ.
LATEST_MODEL_VERSION = 2


def _is_constructor(value: Any) -> bool:
    """A module that is already made is callable too."""
    return callable(value) and (isinstance(value, type) or not hasattr(value, "state_dict"))


def _are_constructors(value: Any) -> bool:
    return not value or all(map(_is_constructor, value if isinstance(value, list | tuple) else [value]))


_ALGORITHM = Kind(
    "an algorithm's constructor, such as @PPOAlgorithm without parentheses",
    lambda value: _is_constructor(value) and (hasattr(value, "rollout_step") or not isinstance(value, type)),
)
_TRANSFORMERS = Kind("a constructor or a list of them, such as @FrameStacker without parentheses", _are_constructors)


def _are_weighted_paths(value: Mapping[Any, Any]) -> bool:
    are_paths = all(isinstance(path, str | os.PathLike) for path in value)
    are_weights = all(isinstance(weight, int | float) and 0 <= weight < math.inf for weight in value.values())
    return are_paths and are_weights and any(value.values())


#: Where trajectories are: one path, or several with their weights.
Paths = str | Annotated[Mapping[str, float], Kind("a dict of paths and their weights", _are_weighted_paths)]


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
    algorithm_ctor: Annotated[Callable[..., Any], _ALGORITHM] | None = None
    data_transformer_ctor: Annotated[Any, _TRANSFORMERS] = None
    random_seed: Count | None = None
    device: str = "auto"
    num_threads: Count = 1
    num_envs: Count | None = None
    compile: bool | Annotated[str, one_of("auto")] = False
    debug: bool = False
    collectors: Annotated[Any, instance_with("prepare", "@Collectors()")] = None
    data_parallel: bool = False

    num_iterations: Count = 0
    num_env_steps: Count = 0
    max_seconds: NonNegative = 0.0

    unroll_length: Size = 8
    complete_episodes: bool = False
    mini_batch_length: Size | None = None
    mini_batch_size: Size | None = None
    burn_in_length: Count = 0
    num_updates_per_train_iter: Size = 4
    whole_replay_buffer_training: bool = True
    clear_replay_buffer: bool = True
    use_rollout_state: bool = True

    initial_collect_steps: Count = 0
    replay_buffer_length: Size = 1024
    max_replay_ratio: NonNegative = 0.0
    replay_device: str | None = None
    priority_replay: bool = False
    priority_replay_alpha: NonNegative = 0.6
    priority_replay_beta: ShareSchedule = 0.4
    hindsight: Annotated[Any, instance_with("relabel", "@Hindsight()")] = None
    demonstrations: Paths | None = None
    demonstration_share: Share = 0.25

    evaluate: bool = False
    eval_interval: Size = 10
    num_eval_episodes: Size = 10
    num_eval_envs: Size = 1
    epsilon_greedy: Share = 0.0

    num_checkpoints: Size = 10
    keep_checkpoints: Count = 0
    checkpoint_seconds: NonNegative = 180.0
    summary_interval: Size = 50
    debug_summaries: bool = False
    summarize_grads_and_vars: bool = False
    summarize_action_distributions: bool = False
    save_trajectories: bool = False
    save_trajectory_infos: bool = False

    callbacks: Any = ()
    environment_ctor: Any = None
    batch_source: Any = None
    dataset: Paths | None = None
    init_from: str | None = None
    keep_best: bool | str = False
    model_version: Annotated[int, Range(1, LATEST_MODEL_VERSION)] | None = None
    episode_step_limit: Count = 100_000
    mixed_precision: bool = False
    eval_temperatures: Sequence[NonNegative] = ()
    checkpoint_interval: Count = 0
    dataset_buffer_length: Count = 0

    def __setattr__(self, name: str, value: Any) -> None:
        fields = self.__dataclass_fields__
        if name == "_given":
            return super().__setattr__(name, value)
        if name not in fields:
            raise UserError(f"TrainerConfig has no field {name!r}.{did_you_mean(name, fields)}")
        if name in vars(self):
            self._given |= {name}
        value = checked(f"TrainerConfig.{name}", fields[name].type, value)
        super().__setattr__(name, os.path.expanduser(value) if isinstance(value, str | os.PathLike) else value)


def given_in_python(config: TrainerConfig) -> frozenset[str]:
    """The fields that were passed or assigned, and so did not come from gin or from their defaults."""
    return config._given


def changed(config: TrainerConfig, **changes: Any) -> TrainerConfig:
    """A copy with other values. Unlike ``dataclasses.replace``, it has gin build nothing again."""
    config = copy.copy(config)
    for name, value in changes.items():
        setattr(config, name, value)
    return config


def num_collectors(config: TrainerConfig) -> int:
    """How many batches of environments each learner is planned for."""
    return max(config.collectors.count, 1) if config.collectors else 1


def default_config() -> TrainerConfig:
    """A config with no folder, which takes nothing from gin."""
    defaults: list[Any] = [field.default for field in dataclasses.fields(TrainerConfig)[1:]]
    return TrainerConfig(None, *defaults)
