"""``call``, ``get_attr`` and ``set_attr``: reach each environment of a batch, in whichever process it lives."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import gymnasium as gym

from alf_lite.environments.suites.isaac import IsaacLabAdapter
from alf_lite.environments.suites.pettingzoo_games import GameAdapter
from alf_lite.environments.vector.autoreset import AlreadyReset
from alf_lite.errors import UserError, did_you_mean


class Request(NamedTuple):
    """``kind`` is the name of one of ``Reachable``'s methods, and ``name`` that of an environment's attribute."""

    kind: str
    name: str
    arguments: Sequence[Any] = ()
    keywords: Mapping[str, Any] = {}

    def answered_by(self, env: Any) -> Any:
        """The outermost wrapper that has the attribute answers, or else the environment inside them all."""
        layers = layers_of(env)
        if self.kind != "get_attr" and (started := [each for each in layers if isinstance(each, AlreadyReset)]):
            started[0].first = None  # The first episodes must see the change too.
        owner = next((layer for layer in layers if hasattr(layer, self.name)), None)
        if owner is None:
            hint = did_you_mean(self.name, (name for layer in layers for name in dir(layer)))
            raise UserError(f"{type(layers[-1]).__name__} has no attribute {self.name!r}.{hint}")
        if self.kind == "set_attr":
            return setattr(owner, self.name, *self.arguments)
        member = getattr(owner, self.name)
        if self.kind == "call" and not callable(member):
            raise UserError(f"{type(owner).__name__}.{self.name} is not a method. Read it with get_attr.")
        return member(*self.arguments, **self.keywords) if self.kind == "call" else member


def layers_of(env: Any) -> list[Any]:
    """The wrappers and adapters from the outside in, and what they hold."""
    layers = [env]
    while isinstance(layers[-1], gym.Wrapper | gym.vector.VectorWrapper):
        layers.append(layers[-1].env)
    if isinstance(layers[-1], GameAdapter):
        # PettingZoo's wrappers pass reads on to the innermost environment, but keep what is written.
        inner = layers[-1].pettingzoo_env
        layers += [getattr(inner, "unwrapped", inner), inner]
    if isinstance(layers[-1], IsaacLabAdapter):
        simulator = layers[-1].simulator
        layers[-1:] = [simulator, getattr(simulator, "unwrapped", simulator)]
    return layers


class Reachable:
    """Environments that one object steps together share its answer."""

    def call(self, name: str, /, *arguments: Any, **keywords: Any) -> list[Any]:
        """Call a method of each environment; returns a result for each."""
        return self._reach(Request("call", name, arguments, keywords))

    def get_attr(self, name: str) -> list[Any]:
        """An attribute of each environment."""
        return self._reach(Request("get_attr", name))

    def set_attr(self, name: str, value: Any) -> None:
        """Give an attribute of each environment this one value. The attribute must exist."""
        self._reach(Request("set_attr", name, (value,)))

    def _reach(self, request: Request) -> list[Any]:
        raise NotImplementedError


class TrainingEnvironments(Reachable):
    """``trainer.env``: the training batch's own members, and a way to every environment that the run trains on."""

    def __init__(self, env: Any, has_collectors: bool) -> None:
        self._env, self._has_collectors = env, has_collectors
        #: While collectors run, their ``CollectorPool``.
        self.collectors: Any = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._env, name)

    def _reach(self, request: Request) -> list[Any]:
        if not self._has_collectors:
            return reach(self._env, request)
        if self.collectors is None:
            raise UserError("the collectors are not running. Reach them from a callback, or within started().")
        if request.kind == "set_attr":  # The learner's own batch takes no step, but judges hindsight's goals.
            reach(self._env, request)
        return self.collectors.reach(request)


def reach(env: Any, request: Request) -> list[Any]:
    """The answers of any batch: through its own method of that kind, or else from the batch itself."""
    if hasattr(env, request.kind):
        return list(getattr(env, request.kind)(request.name, *request.arguments, **request.keywords) or ())
    return [request.answered_by(env)] * env.batch_size
