"""``TrainerConfig``: what to train, for how long, and in what batches."""

import copy
import dataclasses
import math
import numbers
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Self

import gin

from alf_lite.config import arguments
from alf_lite.config.arguments import Count, Kind, NonNegative, Range, Share, ShareSchedule, Size, instance_with, one_of
from alf_lite.errors import UserError, did_you_mean

#: The name of a run folder's conf, and the binding in it that holds the seed.
CONFIG_FILE = "config.gin"
SEED = "TrainerConfig.random_seed"
#: The bindings that can say what a run trains on.
ENV_NAME = "create_environment.env_name"
TASK_KEYS = (ENV_NAME, "create_environment.addresses", "TrainerConfig.environment_ctor", "TrainerConfig.dataset")
#: Where a run goes that is given no folder.
RUNS = Path("runs")
#: The runs that come with the package, and how a name of one starts.
PRETRAINED, _PREFIX = Path(__file__).parent.parent / "pretrained", "pretrained:"
#: CHANGELOG.md says how the versions differ.
LATEST_MODEL_VERSION = 3
_DEFAULT_ITERATIONS = 1000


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


def _are_limits(value: Mapping[Any, Any]) -> bool:
    are_numbers = all(isinstance(each, numbers.Real) and math.isfinite(each) for each in value.values())
    return are_numbers and all(isinstance(key, str) for key in value)


_LIMITS = Kind("a dict of info keys and their limits, such as {'cost': 25}", _are_limits)


class _KnowsWhatWasGiven:
    __slots__ = ("_given",)  # A slot keeps it out of vars(config), which holds the settings alone.
    _given: frozenset[str]

    def __new__(cls, *positional: Any, **named: Any) -> Self:
        # This runs before gin adds its bindings, so it sees what Python code gave, which the run must record.
        config = super().__new__(cls)
        config._given = frozenset([*list(TrainerConfig.__dataclass_fields__)[: len(positional)], *named])
        return config


@gin.configurable(module="alf_lite")
@dataclasses.dataclass
class TrainerConfig(_KnowsWhatWasGiven):
    """The settings of a run, checked whenever one is set.

    Args:
        root_dir: the run folder. With ``None``, nothing is written.
        algorithm_ctor: the algorithm's class, such as ``@PPOAlgorithm``.
        data_transformer_ctor: a transformer's class, or a list of them that is applied in order.
        random_seed: by default ``train`` draws one and records it.
        device: ``'auto'`` is CUDA if there is one, and else the CPU.
        num_threads: torch's threads while updating; 0 is one a core. Use 1 if other work shares the cores.
        compile: trace the rollout step and the update, and run them as C++ or as CUDA graphs. ``'auto'`` does so
            where the run is long enough to gain.
        debug: use one process, stop at the first NaN, and name its source.
        collectors: ``@Collectors()`` collects in other processes.
        data_parallel: train one model in all the processes that ``torchrun`` has started.
        num_iterations, num_env_steps, max_seconds: the first limit that is reached ends the run, and 0 is none. With
            none at all, it takes 1,000 iterations.
        unroll_length: the steps that each environment takes in an iteration.
        complete_episodes: restart all environments in each iteration, run until each has finished an episode, and train
            only on finished ones.
        mini_batch_length: a sequence's trained steps, by default an unroll's. Burn-in and bootstrap steps are extra.
        mini_batch_size: the sequences in a minibatch, by default as many as there are environments.
        burn_in_length: the time steps in front of a sequence that only warm its recurrent state up.
        num_updates_per_train_iter: the epochs over each unroll, or the batches that are sampled.
        whole_replay_buffer_training, clear_replay_buffer: these choose the source, where ``batch_source`` is not set.
            With the first false it is ``'replay'``, and with the second false it is ``'buffer'``.
        use_rollout_state: start a sequence from its stored recurrent state, and not from zeros.
        initial_collect_steps: the steps before the first update, in which most replay algorithms act at random, unless
            there is an ``init_from``. It may not exceed ``num_env_steps``, and with collectors it needs replay.
        replay_buffer_length: the steps that are kept for each environment.
        max_replay_ratio: the most steps that are sampled for each one that is added; 0 is no limit.
        replay_device: where replay is kept, by default on the training device.
        priority_replay: sample sequences by the priorities that the loss returns.
        priority_replay_alpha, priority_replay_beta: the exponents of the priorities, and of the importance weights.
        hindsight: ``@Hindsight()`` replaces goals with those that were achieved.
        demonstrations, demonstration_share: recorded episodes, as a path or a dict of paths and weights, and the share
            of each batch that they fill.
        evaluate, eval_interval: whether to evaluate, every so many iterations and at the end.
        num_eval_episodes, num_eval_envs: the episodes of an evaluation, and the environments that play them.
        epsilon_greedy: in evaluation, the chance of sampling an action and not taking the likeliest.
        num_checkpoints: so many are spread evenly over the run and kept. The last is at its end.
        keep_checkpoints: keep only so many of the newest; 0 keeps all.
        checkpoint_seconds: also save after this long without a checkpoint; 0 is never.
        summary_interval: the iterations between log entries.
        debug_summaries, summarize_grads_and_vars, summarize_action_distributions: write more to TensorBoard.
        save_trajectories, save_trajectory_infos: write each training episode to the run folder, and its infos too.
        callbacks: ``Callback`` objects, which see the run as it goes.
        environment_ctor: what makes the batches for training, evaluation, collectors and ``play``. By default that is
            ``create_environment``.
        batch_source: ``'unroll'``, ``'epochs'``, ``'buffer'``, ``'replay'``, ``'dataset'`` or a ``BatchSource`` class.
        dataset: train on these recorded episodes alone. It is a path, or a dict of paths and weights.
        init_from: a run or a checkpoint. A new run starts with those of its networks and statistics that fit.
        keep_best: also keep the checkpoint with the highest return or, given its name, another metric.
        model_version: which release's network layouts to build, by default the run's own.
        episode_step_limit: evaluation, ``play`` and ``complete_episodes`` truncate an episode there; 0 is never.
        mixed_precision: compute dense layers and convolutions in bfloat16. It is refused on hardware that lacks that.
            ``'auto'`` does so for wide hidden layers, on a CPU that is quicker at it.
        eval_temperatures: also evaluate by sampling at each of these.
        checkpoint_interval: also keep a checkpoint every so many iterations; 0 is never.
        dataset_buffer_length: recorded episodes with more steps than this stream from disk. 0 chooses by the RAM.
        trust: let the run that is resumed, and any teacher, import the code that they name, whoever wrote them.
        chooser: a function of this config, the run's ``Conf`` and its environment, which returns further bindings as
            ``Choice``s. The run records those in its place.
        summary_interval_steps, eval_interval_steps, checkpoint_interval_steps: those intervals in environment steps,
            so that algorithms line up. Each takes the place of the one in iterations, unless it is 0.
        cost_limits: for each of these keys of ``info``, the most that its sum over an episode may be on average.
        demonstration_updates: the updates on the demonstrations alone, before the first step. Their iterations count.
        successful_return: the run's own episodes with at least this return join the demonstrations, and fill half of
            their share of a batch. ``'auto'`` is the median of the demonstrations' returns.
        success_share: the room for those episodes, as a share of all the steps that replay keeps. It is extra.
        initial_restarts: if no episode has ended half-way through ``initial_collect_steps``, all environments are
            reset so many times from then on, evenly, and last at the end. Episodes that this cuts off are not reported.
    """

    root_dir: str | None
    algorithm_ctor: Annotated[Callable[..., Any], _ALGORITHM] | None = None
    data_transformer_ctor: Annotated[Any, _TRANSFORMERS] = None
    random_seed: Count | None = None
    device: str = "auto"
    num_threads: Count = 1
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
    mixed_precision: bool | Annotated[str, one_of("auto")] = False
    eval_temperatures: Sequence[NonNegative] = ()
    checkpoint_interval: Count = 0
    dataset_buffer_length: Count = 0
    trust: bool = False
    chooser: Callable[..., Any] | None = None
    summary_interval_steps: Count = 0
    eval_interval_steps: Count = 0
    checkpoint_interval_steps: Count = 0
    cost_limits: Annotated[Mapping[str, float], _LIMITS] | None = None
    demonstration_updates: Count = 0
    successful_return: float | Annotated[str, one_of("auto")] | None = None
    success_share: Annotated[float, Range(0, 1, above=True)] = 0.05
    initial_restarts: Count = 0

    def __setattr__(self, name: str, value: Any) -> None:
        fields = self.__dataclass_fields__
        if name == "_given":
            return super().__setattr__(name, value)
        if name not in fields:
            raise UserError(f"TrainerConfig has no field {name!r}.{did_you_mean(name, fields)}")
        if name in vars(self):
            self._given |= {name}
        value = arguments.checked(f"TrainerConfig.{name}", fields[name].type, value)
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


def anchor_paths(config: TrainerConfig) -> None:
    """Make its paths absolute, because a simulator may change the working directory."""

    def anchored(path: str) -> str:
        """A name that is no path here, such as ``pretrained:ppo_humanoid``, is left for its reader."""
        return str(Path(path).absolute()) if os.path.exists(path) else path

    if config.root_dir:
        config.root_dir = str(Path(config.root_dir).absolute())
    for name in ("dataset", "demonstrations", "init_from"):
        if isinstance(paths := getattr(config, name), Mapping):
            setattr(config, name, {anchored(path): weight for path, weight in paths.items()})
        elif paths:
            setattr(config, name, anchored(paths))


def num_collectors(config: TrainerConfig) -> int:
    """How many batches of environments each learner is planned for."""
    return max(config.collectors.count, 1) if config.collectors else 1


def progress_of(limits: Any, iteration: int, env_steps: int, seconds: float) -> float:
    """From 0 to 1, by whichever of a config's three limits is nearest."""
    iterations, steps, most_seconds = limits.num_iterations, limits.num_env_steps, limits.max_seconds
    share = iteration / (iterations or (math.inf if steps or most_seconds else _DEFAULT_ITERATIONS))
    if steps and env_steps / steps > share:
        share = env_steps / steps
    if most_seconds and seconds / most_seconds > share:
        share = seconds / most_seconds
    return 1.0 if share > 1 else share


def default_config() -> TrainerConfig:
    """A config with no folder, which takes nothing from gin."""
    defaults: list[Any] = [field.default for field in dataclasses.fields(TrainerConfig)[1:]]
    return TrainerConfig(None, *defaults)


def run_at(given: str | os.PathLike[str]) -> Path:
    """The folder that a path, or a name such as ``pretrained:ppo_humanoid``, stands for."""
    if not os.fspath(given).startswith(_PREFIX):
        return Path(given).expanduser()
    name = os.fspath(given).removeprefix(_PREFIX)
    known = sorted(each.parent.name for each in PRETRAINED.glob(f"*/{CONFIG_FILE}"))
    if name not in known:
        raise UserError(f"there is no pretrained run {name!r}, only {', '.join(known)}.{did_you_mean(name, known)}")
    return PRETRAINED / name


def saved_run_at(given: str | os.PathLike[str]) -> Path:
    """The same, for a folder that must hold a run. It is absolute, since a simulator may change directory."""
    folder = run_at(given)
    if not (folder / CONFIG_FILE).is_file():
        hint = did_you_mean(str(folder), (str(each.parent) for each in folder.parent.glob(f"*/{CONFIG_FILE}")))
        for seed in sorted(folder.glob(f"seed-*/{CONFIG_FILE}"))[:1]:
            raise UserError(f"{folder} holds a run for each seed. Name one of them, such as {seed.parent}.")
        raise UserError(f"{folder} holds no run, and so no checkpoint: it has no {CONFIG_FILE}.{hint}")
    return folder.absolute()


def refuse_training_in(root_dir: str | os.PathLike[str] | None) -> None:
    if root_dir and os.fspath(root_dir).startswith(_PREFIX):
        raise UserError(f"{root_dir} cannot be resumed. Start a new run from it with TrainerConfig.init_from.")
