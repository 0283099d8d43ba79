"""``create_environment``: from an id to a batch of environments, shared among processes."""

import collections
import copy
import functools
import inspect
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any

import gin
import gymnasium as gym
import numpy as np
import torch
from gymnasium.envs.registration import EnvSpec

from alf_lite import nest
from alf_lite.config.arguments import Count, Interval, Range, Size, configurable, one_of
from alf_lite.config.trainer_config import LATEST_MODEL_VERSION, TrainerConfig
from alf_lite.context import model_version_of
from alf_lite.environments import boundary, resolve
from alf_lite.environments.access import layers_of
from alf_lite.environments.factory import ShardFactory, refuse_options_of_one
from alf_lite.environments.remote.client import RemoteShard
from alf_lite.environments.remote.wire import RemoteOptions
from alf_lite.environments.suites import console_games
from alf_lite.environments.vector import autoreset
from alf_lite.environments.vector.batched import LIVES, BatchedEnvironment
from alf_lite.environments.vector.shards import VectorShard
from alf_lite.environments.vector.task_batch import TaskBatch
from alf_lite.environments.vector.tensor_batch import TensorBatch
from alf_lite.errors import UserError
from alf_lite.system import copying
from alf_lite.system.machine import available_cores
from alf_lite.system.seeds import derive_seeds

_USUAL_ENVIRONMENTS, _MOST_ENVIRONMENTS = 8, 65_536
_MOST_WORKERS = 512


@configurable
def create_environment(
    env_name: Any = None,
    num_parallel_environments: Annotated[int, Range(1, _MOST_ENVIRONMENTS)] | Annotated[str, one_of("auto")] = 1,
    num_workers: Count | None = 0,
    env_kwargs: Mapping[str, Any] | Sequence[Mapping[str, Any]] | None = None,
    max_episode_steps: Count | None = None,
    gym_env_wrappers: Sequence[Callable[..., Any]] = (),
    info_keys: Sequence[str] = (),
    seed: Count | None = None,
    render_mode: str | None = None,
    batch_size: int | None = None,
    addresses: Sequence[str] = (),
    eval_addresses: Sequence[str] = (),
    share: tuple[int, int] = (0, 1),
    short_episode_share: Annotated[float, Range(0, 1, below=True)] = 0.0,
    short_episode_steps: Size = 100,
    lives_as_episodes: bool = False,
    action_bounds: Interval | None = None,
    model_version: Annotated[int, Range(1, LATEST_MODEL_VERSION)] = LATEST_MODEL_VERSION,
    padded_lengths: Mapping[str, Size] | None = None,
) -> BatchedEnvironment:
    """A batch of Gymnasium environments.

    Args:
        env_name: any Gymnasium id, or ``module:Id`` to import ``module`` first; a class or function that makes an
            environment, or its ``module:name``; or an instance, which is copied. A vector environment that is
            already made, or a batch of our own protocol, keeps its own size. ``None`` is for a run on a dataset alone.
        num_parallel_environments: the size of the batch. ``"auto"`` is 8, or 1 for an instance that cannot be copied.
        num_workers: processes that share the environments. 0 keeps them in the caller's;
            ``None`` uses one process a core, the caller's among them.
        env_kwargs: the constructor's arguments: one dict, or one for each environment.
        max_episode_steps: the time limit. ``None`` keeps the registered one and 0 removes it.
        gym_env_wrappers: applied to each environment, innermost first.
        info_keys: numbers of ``info`` to put in ``env_info``; NaN on a step that lacks one.
        seed: fixes every environment's random stream, and Python's, NumPy's and torch's own.
            By default it is drawn from torch's.
        render_mode: ``"rgb_array"`` makes ``render()`` return the first environment's frame.
        batch_size: for evaluation and play: make this many, in the caller's process, cycling
            through ``env_kwargs``.
        addresses: ``host:port`` of environment servers, which take the place of the environment and its settings.
        eval_addresses: servers for evaluation and play, which otherwise make ``env_name`` here.
        share: ``(rank, size)`` of this batch among a run's; each gets an equal part of ``addresses``.
        short_episode_share, short_episode_steps: in training, this share of the environments is truncated after that
            many steps, so that a policy whose episodes are long still practises their start. The metrics leave those
            environments' episodes out.
        lives_as_episodes: in training, a step on which ``info["lives"]`` falls has a discount of 0, so that no value
            reaches past it. The game goes on, and metrics report its whole score.
        action_bounds: ``(low, high)`` for a ``Box`` action, in place of its infinite bounds. SAC and TD3 need them.
        model_version: that of the run. One that began under an older version keeps the environment that it had.
        padded_lengths: what the observation's lists, graphs and strings are padded to, by path, as in
            ``{"observation.jobs": 10}``. By default it is 16 items or nodes, and 64 edges or characters. Training
            doubles one that proves too short.
    """
    seed = int(torch.randint(2**31, ())) if seed is None else seed
    copying.reseed_arrived(seed)
    # What a function that makes environments gets, if it has parameters of these names.
    offers = {"seed": seed, "batch_size": batch_size, "share": share, "render_mode": render_mode}
    if inspect.unwrap(getattr(env_name, "func", env_name)) is inspect.unwrap(create_environment):
        return env_name(**{key: each for key, each in offers.items() if each is not None}, model_version=model_version)
    if batch_size:  # Evaluation and play see whole episodes.
        lives_as_episodes, short_episode_share = False, 0.0
    info_keys = [*dict.fromkeys([*info_keys, LIVES])] if lives_as_episodes else info_keys
    finished = functools.partial(_finished, not batch_size and model_version >= 3, lives_as_episodes)
    if servers := _servers(addresses, eval_addresses, batch_size, share):
        _refuse_short_episodes(short_episode_share, "an environment behind a server")
        connect = functools.partial(RemoteShard, servers, _seeds(seed, len(servers)), RemoteOptions())
        return finished(BatchedEnvironment([(range(len(servers)), connect)], step_in_caller=True))
    if env_name is None:
        other = "list eval_addresses for evaluation and play" if addresses else "train on a dataset"
        raise UserError(f"no environment is named. Give one as env= or with --env, or {other}.")
    kwargs = [env_kwargs or {}] if isinstance(env_kwargs, Mapping | None) else list(env_kwargs)
    count = _usual_count(env_name, kwargs) if isinstance(num_parallel_environments, str) else num_parallel_environments
    if not isinstance(env_kwargs, Mapping | None) and len(kwargs) != count:
        raise UserError(f"env_kwargs lists {len(kwargs)} dicts for {count} environments.")
    if batch_size:
        count, num_workers = batch_size, 0
    processes = available_cores() if num_workers is None else num_workers
    processes = min(max(processes, 1), count)
    if count > _MOST_ENVIRONMENTS or processes > _MOST_WORKERS:
        raise UserError(f"the limits are {_MOST_ENVIRONMENTS} environments and {_MOST_WORKERS} workers.")

    found = resolve.resolve(env_name, kwargs[0], {**offers, "num_envs": count})
    if isinstance(found, BatchedEnvironment):  # Another call of this function made it, under the same bindings.
        return found
    if not isinstance(found, EnvSpec) or found.entry_point is None or console_games.is_atari(found):
        _refuse_short_episodes(short_episode_share, str(getattr(found, "id", found)))
    options = max_episode_steps, gym_env_wrappers, info_keys, render_mode, action_bounds, model_version
    factory = ShardFactory(found, *options)
    if not isinstance(found, EnvSpec):
        refuse_options_of_one(f"{found} is a batch", gym_env_wrappers, max_episode_steps, len(kwargs) > 1)
        if not isinstance(found, gym.vector.VectorEnv):
            if action_bounds:
                raise UserError(f"action_bounds cannot be used with {found}. Put the bounds in its action_spec.")
            if padded_lengths:
                raise UserError(f"padded_lengths cannot be used with {found}, whose specs have their own shapes.")
            return finished(found)
        return finished(_from_vector(factory.finished(found), seed, info_keys, padded_lengths))
    has_own_options = gym_env_wrappers or len(kwargs) > 1 or short_episode_share or lives_as_episodes or action_bounds
    if isinstance(found.entry_point, resolve.Factory) and found.entry_point.is_task and not has_own_options:
        task = found.entry_point.make(**kwargs[0])
        return finished(TaskBatch(task, count, seed, factory.time_limit, info_keys, render_mode))
    if isinstance(found.entry_point, resolve.Factory) and found.entry_point.is_sole:
        count, processes, num_workers = 1, 1, 0
    if found.entry_point == console_games.ENTRY_POINT:  # A process can hold only one emulator.
        processes = num_workers = count
    kwargs, seeds = [kwargs[index % len(kwargs)] for index in range(count)], _seeds(seed, count)
    if found.entry_point is None and processes == 1 and not num_workers:
        return finished(_from_vector(factory.make_vector(kwargs), seed, info_keys, padded_lengths))
    edges = [count * index // processes for index in range(processes + 1)]
    is_short = np.diff(np.floor(np.arange(count + 1) * short_episode_share)) > 0  # Spread evenly, and never the first.
    caps = [short_episode_steps if each else None for each in is_short]
    shards = [
        (range(low, high), functools.partial(factory.make_shard, kwargs[low:high], seeds[low:high], caps[low:high]))
        for low, high in itertools.pairwise(edges)
    ]
    env = BatchedEnvironment(shards, step_in_caller=not num_workers, lengths=padded_lengths)
    env.unreported, env.time_limit = frozenset(is_short.nonzero()[0].tolist()), factory.time_limit
    return finished(env)


def make_environment(config: TrainerConfig, **options: Any) -> Any:
    """A run's batch. ``config.environment_ctor``, if it is set, takes the place of the conf's ``env_name``."""
    named = {} if config.environment_ctor is None else {"env_name": config.environment_ctor}
    if config.cost_limits:
        bound = gin.get_bindings(create_environment, resolve_references=False).get("info_keys", ())
        bound = copy.deepcopy(bound)  # To gin, a deep copy of a reference is what it refers to.
        named["info_keys"] = [*dict.fromkeys([*bound, *config.cost_limits])]
    return create_environment(**named, **options, model_version=model_version_of(config))


def has_no_environment(config: TrainerConfig) -> bool:
    """Whether the conf names no environment, and nothing else gives one."""
    bound = gin.get_bindings(create_environment, resolve_references=False)
    return config.environment_ctor is None and bound.get("env_name") is None and not bound.get("addresses")


def _usual_count(given: Any, kwargs: Sequence[Any]) -> int:
    if len(kwargs) > 1:
        return len(kwargs)
    is_instance = hasattr(given, "step") and not isinstance(given, type)
    return 1 if is_instance and copying.why_not_copyable(given) else _USUAL_ENVIRONMENTS


def _finished(checks_rounding: bool, counts_lives: bool, env: Any) -> Any:
    if checks_rounding and isinstance(env, BatchedEnvironment):
        env.check_rounding()
    if counts_lives:
        if not (isinstance(env, BatchedEnvironment) and LIVES in env.description.info_keys):
            env.close()
            raise UserError(f"lives_as_episodes needs a Gymnasium environment of arrays, with {LIVES!r} in its info.")
        env.count_lives()
    return env


def _refuse_short_episodes(share: float, name: str) -> None:
    if share:
        raise UserError(f"short_episode_share cannot be used with {name}, whose time limit is not ours to set.")


def _from_vector(env: Any, seed: int, info_keys: Sequence[str], lengths: Mapping[str, int] | None) -> Any:
    """Gymnasium's plain lists are seeded as ours are. Of another, only a reset shows whether it works on tensors."""
    seeds = _seeds(seed, env.num_envs)
    is_a_list = type(env.unwrapped) in (gym.vector.SyncVectorEnv, gym.vector.AsyncVectorEnv)
    seed_each = is_a_list and all(type(each).__module__.startswith("alf_lite.") for each in layers_of(env)[:-1])
    try:
        env = env if seed_each else autoreset.AlreadyReset(env, seeds[0])
    except (TypeError, ValueError) as error:
        boundary.explain_old_api(error, "reset")
        raise
    first = [] if seed_each else nest.flatten(env.first[0])
    if first and isinstance(first[0], torch.Tensor):
        return TensorBatch(env, first[0].device, seeds[0], info_keys, lengths)
    shard = functools.partial(VectorShard, env, seeds, info_keys, seed_each)
    return BatchedEnvironment([(range(env.num_envs), shard)], step_in_caller=True, lengths=lengths)


def _seeds(seed: int, count: int) -> list[int]:
    # Seeds 0 and 1 must share no stream, as they would with Gymnasium's seed + i.
    return [each >> 2 for each in derive_seeds(seed, count)]


def _servers(
    addresses: Sequence[str], eval_addresses: Sequence[str], batch_size: int | None, share: tuple[int, int]
) -> Sequence[str]:
    everyone, (rank, size) = [*addresses, *eval_addresses], share
    if repeated := [address for address, count in collections.Counter(everyone).items() if count > 1]:
        raise UserError(f"{repeated[0]} is listed twice, but a server has only one environment.")
    if len(addresses) % size:
        raise UserError(f"{len(addresses)} addresses cannot be shared equally among {size} collectors or learners.")
    return eval_addresses[:batch_size] if batch_size else addresses[rank::size]
