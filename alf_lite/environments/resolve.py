"""From whatever names an environment, an id, a class, a function or an instance, to what a batch is made from."""

import contextlib
import copy
import dataclasses
import functools
import importlib
import inspect
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from types import ModuleType
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec

from alf_lite.environments.suites import bullet, console_games, isaac, toy
from alf_lite.environments.suites.isaac import IsaacLabAdapter, has_isaac_api
from alf_lite.environments.suites.pettingzoo_games import ParallelEnvAdapter, TurnsAdapter
from alf_lite.environments.vector.autoreset import without_pauses
from alf_lite.errors import UserError, did_you_mean, import_extra, install_hint
from alf_lite.system.copying import independent_copy, why_not_copyable

_OWN = bullet.SPECS | toy.SPECS
_TENSOR_TASKS = {f"alf_lite/Tensor{name}-v0": name for name in ("CartPole", "Pendulum", "FrozenLake")}
# Ids that an optional package registers when it is imported: pattern, module, extra.
_FAMILIES = (
    (r"ALE/.*|.*NoFrameskip-v\d", "ale_py", "atari"),
    (r"Panda.*", "panda_gym", "goals"),
    (r"Fetch.*", "gymnasium_robotics", "fetch"),
    (r"dm_control/.*", "shimmy", "dm-control"),
    (r".*BulletEnv-v0", "pybullet_envs_gymnasium", "bullet-reference"),
    (r"MiniGrid-.*|BabyAI-.*", "minigrid", "minigrid"),
    (r"MinAtar/.*", "minatar.gym", "minatar"),
    (r"popgym-.*", "popgym", "popgym"),
    (r"Vizdoom.*", "vizdoom.gymnasium_wrapper", "vizdoom"),
)
_BATCH_MEMBERS = ("batch_size", "observation_spec", "action_spec", "reward_spec", "reset", "step")
_EXTRAS = {"pettingzoo": "multiagent", "mpe2": "multiagent"} | {
    module.partition(".")[0]: extra for _, module, extra in _FAMILIES
}


@dataclasses.dataclass
class Factory:
    """The entry point of an environment that was not registered. One that takes no render mode may have set its own."""

    make: Callable[..., Any]
    takes_render_mode: bool = False
    #: Whether ``make`` always gives the user's one instance, which cannot be copied and is never closed.
    is_sole: bool = False
    #: Whether ``make`` gives a ``TensorTask``, of which one can serve a whole batch.
    is_task: bool = False

    def __call__(self, render_mode: str | None = None, **kwargs: Any) -> gym.Env[Any, Any]:
        env = self.make(**kwargs, **{"render_mode": render_mode} if render_mode and self.takes_render_mode else {})
        if _is_tensor_task(env):
            from alf_lite.environments.vector.task_batch import TaskEnv  # Other workers need no torch.

            return TaskEnv(env, render_mode)
        if not isinstance(env, gym.Env):
            env = (TurnsAdapter if hasattr(env, "agent_iter") else ParallelEnvAdapter)(env, render_mode)
        return _LeftOpen(env) if self.is_sole else env


def find_spec(env_name: str) -> Any:
    """The spec of ``Id`` or ``module:Id``, or the class or function that ``module:name`` names.

    A bare Bullet locomotion id means our batched task.
    """
    if env_name in _OWN:
        return _OWN[env_name]
    if env_name in _TENSOR_TASKS:
        return getattr(importlib.import_module("alf_lite.environments.suites.tensor_tasks"), _TENSOR_TASKS[env_name])
    if env_name.startswith("Mjlab-"):
        return isaac.mjlab_task(env_name)
    if env_name.startswith(console_games.PREFIX):
        return console_games.spec_of(env_name)
    module, _, env_id = env_name.rpartition(":")
    if module:
        constructor = getattr(_import_named(module, env_name), env_id, None)
        if env_id not in gym.registry and (callable(constructor) or hasattr(constructor, "step")):
            return constructor
    elif env_id not in gym.registry:
        for pattern, package, extra in _FAMILIES:
            if re.fullmatch(pattern, env_id):
                imported = import_extra(package, extra)
                if package == "minatar.gym" and not any(each.startswith("MinAtar/") for each in gym.registry):
                    imported.register_envs()  # Importing it registers nothing.
    versions = [spec for spec in gym.registry.values() if spec.id.rpartition("-v")[0] == env_id]
    if versions and env_id not in gym.registry:
        return max(versions, key=lambda spec: spec.version or 0)
    try:
        return gym.spec(env_id)
    except gym.error.Error as error:
        if module and env_id.isidentifier():
            hint = did_you_mean(env_id, dir(sys.modules[module]))
            raise UserError(f"the module {module!r} neither defines nor registers {env_id!r}.{hint}") from None
        raise UserError(f"unknown environment {env_name!r}: {error}") from None


def make(spec: EnvSpec, **kwargs: Any) -> gym.Env[Any, Any]:
    with reporting_mistakes(spec.id, kwargs):
        if not isinstance(spec.entry_point, Factory):
            return gym.make(spec, disable_env_checker=True, **kwargs)
        # gym.make would write its own spec over that of the environment which the factory returns.
        limit = kwargs.pop("max_episode_steps", -1)
        env = spec.entry_point(**kwargs)
        return env if limit == -1 else gym.wrappers.TimeLimit(env, limit)


def takes_render_mode(factory: Callable[..., Any]) -> bool:
    parameters = inspect.signature(factory).parameters
    return "render_mode" in parameters or any(each.kind is each.VAR_KEYWORD for each in parameters.values())


@contextlib.contextmanager
def reporting_mistakes(name: str, kwargs: Mapping[str, Any]) -> Iterator[None]:
    """Around making an environment: a missing dependency or a wrong argument is the user's to fix."""
    try:
        yield
    except gym.error.DependencyNotInstalled as error:
        hint = next((install_hint(extra) for extra in ("mujoco", "box2d") if extra in str(error).lower()), str(error))
        raise UserError(f"{name} needs a package that is not installed. {hint}") from None
    except TypeError as error:
        match = re.search(r"unexpected keyword argument '(\w+)'", str(error))
        if not (match and match[1] in kwargs):
            raise
        fix = "it cannot be shown or recorded; use --norender" if match[1] == "render_mode" else "check env_kwargs"
        raise UserError(f"{name} takes no argument {match[1]!r}: {fix}.") from None


def import_entry_point(spec: EnvSpec) -> None:
    """Import the module that defines the environment, so that its gin bindings can be read."""
    entry_point = spec.entry_point or spec.vector_entry_point
    if isinstance(entry_point, str):
        with contextlib.suppress(gym.error.DependencyNotInstalled):
            importlib.import_module(entry_point.partition(":")[0])


def _import_named(module: str, env_name: str) -> ModuleType:
    if module.endswith(".py") or not all(re.fullmatch(r"[^/\\]+", part) for part in module.split(".")):
        raise UserError(
            f"environment {env_name!r} must name a module, as in 'my_module:Task', and not a path. Work in the file's "
            "folder, or add that to PYTHONPATH."
        )
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if not f"{module}.".startswith(f"{error.name}."):
            raise
        hint = f" {install_hint(_EXTRAS[error.name])}" if error.name in _EXTRAS else ""
        raise UserError(f"environment {env_name!r} needs the module {module!r}, which cannot be found.{hint}") from None


def resolve(given: Any, kwargs: Mapping[str, Any], offers: Mapping[str, Any]) -> Any:
    """An ``EnvSpec`` to make many from, a Gymnasium vector environment, or a batch of our own protocol.

    A factory gets ``kwargs``, and those of ``offers`` that it has parameters for.
    """
    given = find_spec(given) if isinstance(given, str) else given
    if isinstance(given, EnvSpec):
        return given
    name = getattr(given, "__name__", type(given).__name__)
    if isinstance(given, type) and issubclass(given, gym.Env) and not has_isaac_api(given):
        return EnvSpec(_as_id(name), Factory(given, takes_render_mode=True))
    if isinstance(given, type) and issubclass(given, gym.vector.VectorEnv):
        return EnvSpec(_as_id(name), vector_entry_point=functools.partial(given))
    if isinstance(given, type) or (callable(given) and not hasattr(given, "step")):
        return _from_factory(given, name, kwargs, offers)
    if kwargs:
        raise UserError(f"env_kwargs cannot reach {given}, which is already made. Give its class, or no env_kwargs.")
    if _is_tensor_task(given):
        return _task_spec(name, functools.partial(copy.deepcopy, given), given)
    given = IsaacLabAdapter(given) if has_isaac_api(given) else given
    return _from_instance(given, name, offers["num_envs"], needs_copy=bool(offers.get("batch_size")))


def _from_factory(factory: Callable[..., Any], name: str, kwargs: Mapping[str, Any], offers: Mapping[str, Any]) -> Any:
    """Only what it returns shows its kind, so one is made here."""
    parameters = inspect.signature(factory).parameters
    arguments = {key: value for key, value in offers.items() if key in parameters and value is not None} | dict(kwargs)
    with reporting_mistakes(name, arguments):
        made = factory(**arguments)
    if _is_tensor_task(made):
        return _task_spec(name, factory, made)
    made = IsaacLabAdapter(made) if has_isaac_api(made) else made
    if not _is_single(made, name):
        return made
    getattr(made, "close", lambda: None)()
    return EnvSpec(_as_id(name), Factory(factory, takes_render_mode(factory)))


def _from_instance(env: Any, name: str, count: int, needs_copy: bool) -> Any:
    """The caller keeps its instance, which is never closed. Evaluation ``needs_copy``, or it would end episodes."""
    is_single = _is_single(env, name)
    if not (is_single or needs_copy):
        return _VectorLeftOpen(without_pauses(env)) if isinstance(env, gym.vector.VectorEnv) else _Borrowed(env)
    if not (reason := why_not_copyable(env)):
        copied = functools.partial(independent_copy, env)
        return EnvSpec(_as_id(name), Factory(copied)) if is_single else copied()
    if needs_copy or count > 1:
        wanted = "evaluation needs a second environment" if needs_copy else f"the batch needs {count} environments"
        other = "" if needs_copy else ", or set create_environment.num_parallel_environments = 1"
        raise UserError(
            f"{wanted}, but {env} cannot be copied ({reason}). Give its class or a function that makes one{other}."
        )
    return EnvSpec(_as_id(name), Factory(lambda: env, is_sole=True))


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
        "an environment must be a Gymnasium id, Env or VectorEnv, a TensorTask, a PettingZoo environment, a batch with "
        f"{', '.join(_BATCH_MEMBERS)}, or a class or function that makes one; not {type(env).__name__}."
    )


def _is_tensor_task(env: Any) -> bool:
    return getattr(type(env), "is_tensor_task", False)


def _task_spec(name: str, make: Callable[..., Any], task: Any) -> EnvSpec:
    return EnvSpec(_as_id(name), Factory(make, is_task=True), max_episode_steps=task.max_episode_steps)


def _as_id(name: str) -> str:
    return "".join(filter(str.isalnum, name)) or "Environment"


class _LeftOpen(gym.Wrapper[Any, Any, Any, Any]):
    def close(self) -> None:
        """Its owner closes it."""


class _VectorLeftOpen(gym.vector.VectorWrapper):
    def close(self, **kwargs: Any) -> None:
        """Its owner closes it."""


class _Borrowed:
    def __init__(self, env: Any) -> None:
        vars(self)["_env"] = env

    def __getattr__(self, name: str) -> Any:
        return getattr(self._env, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._env, name, value)

    def __dir__(self) -> list[str]:
        return dir(self._env)

    def close(self) -> None:
        """Its owner closes it."""
