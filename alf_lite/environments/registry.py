"""From an environment id to its Gymnasium spec."""

import contextlib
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

from alf_lite.checks.errors import UserError, did_you_mean, import_extra, install_hint
from alf_lite.environments import bullet, isaac, retro, tasks

_OWN = bullet.SPECS | tasks.SPECS
# Ids that an optional package registers when it is imported: pattern, module, extra.
_FAMILIES = (
    (r"ALE/.*|.*NoFrameskip-v\d", "ale_py", "atari"),
    (r"Panda.*", "panda_gym", "goals"),
    (r"Fetch.*", "gymnasium_robotics", "fetch"),
    (r"dm_control/.*", "shimmy", "dm-control"),
    (r".*BulletEnv-v0", "pybullet_envs_gymnasium", "bullet-reference"),
)
_EXTRAS = {"pettingzoo": "multiagent", "mpe2": "multiagent"} | {module: extra for _, module, extra in _FAMILIES}


class Factory(functools.partial[gym.Env[Any, Any]]):
    """The entry point of an environment that was not registered."""


def find_spec(env_name: str) -> Any:
    """The spec of ``Id`` or ``module:Id``, or the class or function that ``module:name`` names.

    A bare Bullet locomotion id means our batched task.
    """
    if env_name in _OWN:
        return _OWN[env_name]
    if env_name.startswith("Mjlab-"):
        return isaac.mjlab_task(env_name)
    if env_name.startswith(retro.PREFIX):
        return retro.spec_of(env_name)
    module, _, env_id = env_name.rpartition(":")
    if module:
        constructor = getattr(_import_named(module, env_name), env_id, None)
        if env_id not in gym.registry and (callable(constructor) or hasattr(constructor, "step")):
            return constructor
    elif env_id not in gym.registry:
        for pattern, package, extra in _FAMILIES:
            if re.fullmatch(pattern, env_id):
                import_extra(package, extra)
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
        hint = install_hint("mujoco") if "mujoco" in str(error).lower() else str(error)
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
