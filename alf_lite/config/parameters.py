"""The parameters of a class or function, with their defaults and their meanings."""

import inspect
import re
from collections.abc import Iterable
from typing import Any, NamedTuple

_MEANINGS = {
    "observation_spec": "the nest of specs of one observation.",
    "action_spec": "the nest of specs of one action.",
    "input_tensor_spec": "the nest of specs of its input.",
    "input_size": "the number of features that it gets.",
    "env": "the environment.",
    "num_envs": "the size of the batch of environments.",
    "config": "the run's ``TrainerConfig``.",
    "algorithm": "the ``Algorithm``.",
    "actor_network_ctor critic_network_ctor": "makes that network; ``networks.build_network`` has the contract.",
    "actor_optimizer critic_optimizer": "for that network; by default it shares ``optimizer``.",
    "num_critic_replicas": "the number of critics.",
    "gamma": "the discount for each step.",
    "td_lambda": "from 0, for one-step targets, to 1, for whole returns.",
    "rho_clip c_clip": "V-trace's limits on the importance ratio: in each error, and in the trace.",
    "progress_type": "the unit of time: ``'percent'``, from 0 to 1, or ``'env_steps'`` or ``'iterations'``.",
    "fields": "the paths in the observation that it applies to, such as ``['image']``. By default, all that it can.",
    "buffer_size": "how many of the latest episodes are averaged.",
    "outer_rank": "how many leading dimensions are kept. The others are summed.",
    "reward": "``[T, B]``: what the action before each row earned.",
    "discount": "``[T, B]``: 0 where an episode terminated, and else 1.",
    "value": "``[T, B]``: the estimated value of each row.",
    "is_first is_last": "``[T, B]``: the rows that start an episode, or end one.",
    "valid": "``[T, B]``: the rows that count.",
    "nest": "tuples, namedtuples, lists and dicts, nested in any way.",
    "nests": "a list of nests that have the same layout.",
    "distributions": "a nest of ``torch.distributions``, with one for each part of the action.",
    "network": "a module that maps ``(inputs, state)`` to ``(output, state)``.",
    "dim": "the dimension of each tensor along which it works.",
}
COMMON_MEANINGS = {name: meaning for names, meaning in _MEANINGS.items() for name in names.split()}


_LIBRARIES = {"alf_lite", "torch", "gin", "abc", "builtins", "dataclasses", "typing"}
_ARGS = re.compile(r"^Args:\n((?:    .*\n?)+)", re.MULTILINE)
_ENTRY = re.compile(r"^    (\w+(?:, \w+)*): (.*(?:\n     .*)*)", re.MULTILINE)


class Parameter(NamedTuple):
    annotation: Any
    #: ``inspect.Parameter.empty`` if it must be given.
    default: Any
    meaning: str


def parameters_of(target: Any) -> tuple[dict[str, Parameter], bool]:
    """Those that it takes, following ``**kwargs`` up the base classes; and whether any name may do."""
    is_class = inspect.isclass(target)
    owners = target.__mro__[:-1] if is_class else [target]
    functions = [vars(base)["__init__"] for base in owners if "__init__" in vars(base)] if is_class else [target]
    meanings = COMMON_MEANINGS | {
        name: text for owner in reversed(owners) for name, text in _meanings_in(owner).items()
    }
    found: dict[str, Parameter] = {}
    for function in functions:
        own = list(inspect.signature(function).parameters.values())[is_class:]  # Without self.
        for each in own:
            if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY):
                found.setdefault(each.name, Parameter(each.annotation, each.default, meanings.get(each.name, "")))
        if not any(each.kind is each.VAR_KEYWORD for each in own):
            return found, False
    return found, bool(functions)


def description_of(target: Any) -> str:
    """Its docstring without the ``Args``."""
    return _ARGS.sub("", inspect.cleandoc(target.__doc__ or "")).strip()


def written_default(default: Any) -> str:
    return "required" if default is inspect.Parameter.empty else getattr(default, "__name__", None) or repr(default)


def _meanings_in(owner: Any) -> dict[str, str]:
    section = "".join(_ARGS.findall(inspect.cleandoc(owner.__doc__ or "")))
    return {name: " ".join(text.split()) for names, text in _ENTRY.findall(section) for name in names.split(", ")}


def is_users(code: Any) -> bool:
    """Whether a class or function is neither ours nor that of a library that we build on."""
    return str(code.__module__).partition(".")[0] not in _LIBRARIES


def is_built_in(parts: Iterable[Any]) -> bool:
    """Whether none of them is of a class of the user's."""
    return not any(is_users(type(part)) for part in parts)
