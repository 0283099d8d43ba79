"""From whatever names an environment, an id, a class, a function or an instance, to what a batch is made from."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec

from alf_lite.checks.errors import UserError
from alf_lite.environments.autoreset import without_pauses
from alf_lite.environments.isaac import IsaacLabAdapter, has_isaac_api
from alf_lite.environments.multi_agent import ParallelEnvAdapter
from alf_lite.environments.registry import Factory, find_spec, reporting_mistakes, takes_render_mode
from alf_lite.environments.turns import TurnsAdapter
from alf_lite.processes.copying import independent_copy, why_not_copyable

_BATCH_MEMBERS = ("batch_size", "observation_spec", "action_spec", "reward_spec", "reset", "step")


class Sole(EnvSpec):
    """The spec of one Gymnasium environment that cannot be copied."""


def resolve(given: Any, kwargs: Mapping[str, Any], offers: Mapping[str, Any]) -> Any:
    """An ``EnvSpec`` to make many from, a Gymnasium vector environment, or a batch of our own protocol.

    A factory gets ``kwargs``, and those of ``offers`` that it has parameters for.
    """
    given = find_spec(given) if isinstance(given, str) else given
    if isinstance(given, EnvSpec):
        return given
    name = getattr(given, "__name__", type(given).__name__)
    if isinstance(given, type) and issubclass(given, gym.Env) and not has_isaac_api(given):
        return EnvSpec(_as_id(name), Factory(given))
    if isinstance(given, type) and issubclass(given, gym.vector.VectorEnv):
        return EnvSpec(_as_id(name), vector_entry_point=functools.partial(given))
    if isinstance(given, type) or (callable(given) and not hasattr(given, "step")):
        return _from_factory(given, name, kwargs, offers)
    if kwargs:
        raise UserError(f"env_kwargs cannot reach {given}, which is already made. Give its class, or no env_kwargs.")
    given = IsaacLabAdapter(given) if has_isaac_api(given) else given
    return _from_instance(given, name, offers["num_envs"], needs_copy=bool(offers.get("batch_size")))


def _from_factory(factory: Callable[..., Any], name: str, kwargs: Mapping[str, Any], offers: Mapping[str, Any]) -> Any:
    """Only what it returns shows its kind, so one is made here."""
    parameters = inspect.signature(factory).parameters
    arguments = {key: value for key, value in offers.items() if key in parameters and value is not None} | dict(kwargs)
    with reporting_mistakes(name, arguments):
        made = factory(**arguments)
    made = IsaacLabAdapter(made) if has_isaac_api(made) else made
    if not _is_single(made, name):
        return made
    getattr(made, "close", lambda: None)()
    make = factory if takes_render_mode(factory) else functools.partial(_without_render_mode, factory)
    return EnvSpec(_as_id(name), Factory(make) if isinstance(made, gym.Env) else Factory(_adapter_for(made), make))


def _without_render_mode(factory: Callable[..., Any], render_mode: str | None = None, **kwargs: Any) -> Any:
    """A factory that takes none may have set its own."""
    return factory(**kwargs)


def _from_instance(env: Any, name: str, count: int, needs_copy: bool) -> Any:
    """The caller keeps its instance, which is never closed. Evaluation ``needs_copy``, or it would end episodes."""
    is_single = _is_single(env, name)
    if not (is_single or needs_copy):
        return _borrowed(env)
    if not (reason := why_not_copyable(env)):
        return EnvSpec(_as_id(name), Factory(_copy_of, env)) if is_single else independent_copy(env)
    if needs_copy or count > 1:
        wanted = "evaluation needs a second environment" if needs_copy else f"the batch needs {count} environments"
        other = "" if needs_copy else ", or set create_environment.num_parallel_environments = 1"
        raise UserError(
            f"{wanted}, but {env} cannot be copied ({reason}). Give its class or a function that makes one{other}."
        )
    return Sole(_as_id(name), Factory(_lent, env))


def _is_single(env: Any, name: str) -> bool:
    """Whether it is one Gymnasium or PettingZoo environment, and not a batch."""
    if isinstance(env, gym.Env) or hasattr(env, "possible_agents"):
        return True
    if isinstance(env, gym.vector.VectorEnv) or all(hasattr(env, member) for member in _BATCH_MEMBERS):
        return False
    if hasattr(env, "step_wait") and hasattr(env, "env_method"):
        raise UserError(
            f"{type(env).__name__} is Stable-Baselines3's kind of batch. Give the function that makes one environment. "
            "ObservationNormalizer and RewardNormalizer take the place of VecNormalize."
        )
    raise UserError(
        "an environment must be a Gymnasium id, Env or VectorEnv, a PettingZoo environment, a batch with "
        f"{', '.join(_BATCH_MEMBERS)}, or a class or function that makes one; not {type(env).__name__}."
    )


def _copy_of(env: Any, render_mode: str | None = None) -> gym.Env[Any, Any]:
    return _as_gymnasium(independent_copy(env))


def _lent(env: Any, render_mode: str | None = None) -> gym.Env[Any, Any]:
    return _LeftOpen(_as_gymnasium(env))


def _borrowed(batch: Any) -> Any:
    return _VectorLeftOpen(without_pauses(batch)) if isinstance(batch, gym.vector.VectorEnv) else _Borrowed(batch)


def _as_gymnasium(env: Any) -> gym.Env[Any, Any]:
    return env if isinstance(env, gym.Env) else _adapter_for(env)(lambda: env)


def _adapter_for(env: Any) -> Callable[..., gym.Env[Any, Any]]:
    return TurnsAdapter if hasattr(env, "agent_iter") else ParallelEnvAdapter


def _as_id(name: str) -> str:
    return "".join(filter(str.isalnum, name)) or "Environment"


class _LeftOpen(gym.Wrapper[Any, Any, Any, Any]):
    def close(self) -> None:
        """Its owner closes it."""


class _VectorLeftOpen(gym.vector.VectorWrapper):
    def close(self, **kwargs: Any) -> None:
        """Its owner closes it."""


class _Borrowed:
    """A batch that its owner closes."""

    def __init__(self, env: Any) -> None:
        vars(self)["_env"] = env

    def __getattr__(self, name: str) -> Any:
        return getattr(self._env, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._env, name, value)

    def __dir__(self) -> list[str]:
        return dir(self._env)

    def close(self) -> None:
        pass
