"""``ObservationEncoder``: any observation, as its environment gives it, to one vector of features."""

import functools
import operator
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from alf_lite import context, nest
from alf_lite.config.arguments import Count, configurable
from alf_lite.data_structures import ACTION_MASK, Experience
from alf_lite.environments.spaces import leaves_of
from alf_lite.errors import UserError, did_you_mean
from alf_lite.nest import Nest
from alf_lite.networks.building import NetworkCtor, build_network
from alf_lite.networks.entities import Entities, Graph, Table
from alf_lite.networks.fields import Field, Image, Sketch, Text, Vectors
from alf_lite.networks.network import state_spec_of
from alf_lite.specs import TensorSpec, image_axes
from alf_lite.transformers.base import presence

_Keys = tuple[Any, ...]
# Fewer features than this would lose too much to a layer norm.
_FEWEST_NORMALIZED = 16


class Encoded(NamedTuple):
    """``[B, size]`` features, and for each list the ``[B, members, size]`` tokens."""

    features: Tensor
    tokens: list[Tensor]


@configurable
class ObservationEncoder(nn.Module):
    """Numbers are standardised and categories are one-hot. Images get convolutions, text tokens, and lists attention.

    It keeps its own statistics, which ``observe`` moves. Behind an ``ObservationNormalizer`` it needs none, so it also
    serves as any algorithm's ``encoder_ctor``.

    Args:
        observation_spec: the nest of specs of one observation.
        choices: the number of choices of a discrete action. A matrix with a row for each is also read as a list.
        encoder_ctor: an encoder of your own for the whole observation, or a dict of them by key. It gets its input as
            the environment gave it. ``networks.build_network`` has the contract.
    """

    fields: Any

    def __init__(
        self,
        observation_spec: Nest,
        *,
        choices: Count = 0,
        encoder_ctor: NetworkCtor | Mapping[str, NetworkCtor] | None = None,
    ) -> None:
        super().__init__()
        own, texts = _own_encoders(encoder_ctor, observation_spec), _texts()
        self._names: dict[str, _Keys] = {}
        fields: list[tuple[_Keys, Field]] = []
        for keys, spec in parts_of(observation_spec, tuple(own)):
            if keys in own:
                fields.append((keys, _Own(own[keys], spec)))
            elif isinstance(spec, dict):
                fields.append((keys, Graph(spec) if "nodes" in spec else Entities(spec)))
            elif keys in texts and spec.is_discrete:
                fields.append((keys, Text()))
            elif image_axes(spec) and ACTION_MASK not in keys:
                fields.append((keys, Image(spec)))
            else:
                # The normaliser knows a goal by its key.
                is_named = len(keys) == 1 and str(keys[0]).isidentifier() and str(keys[0])[0] != "_"
                self._names[keys[0] if is_named else f"_{len(self._names)}"] = keys
                if spec.ndim == 2 and spec.is_continuous and choices > 2 and choices - spec.shape[0] in (0, 1):
                    fields.append((keys, Table(spec)))
        self.vectors = Vectors(self._vectors_in(observation_spec))
        self.fields = nn.ModuleList(field for _, field in fields)
        self._keys, self.lists = [keys for keys, _ in fields], sum(isinstance(each, Entities) for each in self.fields)
        self.size = self.vectors.size + sum(field.size for field in self.fields)
        if not self.size:
            raise UserError(f"the observation holds nothing to learn from: {observation_spec}.")
        self.output_spec = TensorSpec((self.size,))

    def forward(self, observation: Nest, state: Nest = ()) -> tuple[Tensor, Nest]:
        return self.encode(observation).features, state

    def encode(self, observation: Nest) -> Encoded:
        """For a ``[B]`` batch."""
        parts, tokens = [self.vectors.forward(self._vectors_in(observation))] if self._names else [], []
        for keys, field in zip(self._keys, self.fields, strict=True):
            output = field(_at(observation, keys))
            if isinstance(field, Entities):
                tokens.append(output[1])
            parts.append(output[0] if isinstance(field, Entities) else output)
        return Encoded(parts[0] if len(parts) == 1 else torch.cat(parts, 1), tokens)

    def sketch(self, observation: Nest, without: str = "") -> Sketch:
        """What it would read of a ``[B]`` batch, before any weights, and ``without`` the entry of that key."""
        sketch = self.vectors.sketch(self._vectors_in(observation), without)
        for keys, field in zip(self._keys, self.fields, strict=True):
            if keys != (without,):
                for kind, own in zip(sketch, field.sketch(_at(observation, keys)), strict=True):
                    kind += own
        return sketch

    def observe(self, steps: Experience) -> None:
        """Take ``[T, B]`` collected steps into the statistics, each step once."""
        present = presence(steps)
        self.vectors.observe(self._vectors_in(steps.observation), present)
        for keys, field in zip(self._keys, self.fields, strict=True):
            field.observe(_at(steps.observation, keys), present)

    def _vectors_in(self, observation: Nest) -> dict[str, Any]:
        return {name: _at(observation, keys) for name, keys in self._names.items()}


def parts_of(spec: Nest, whole: tuple[_Keys, ...] = (), keys: _Keys = ()) -> Iterator[tuple[_Keys, Nest]]:
    """The leaves, lists and graphs of an observation's spec, each with its keys. Those at ``whole`` are not split."""
    if keys in whole or isinstance(spec, TensorSpec) or _is_list(spec) or _is_graph(spec):
        yield keys, spec
    else:
        for key in nest.structure(spec).entries():
            yield from parts_of(spec[key] if isinstance(spec, dict) else spec[int(key)], whole, (*keys, key))


def _is_list(spec: Nest) -> bool:
    if not (isinstance(spec, dict) and spec.keys() == {"items", "present"} and isinstance(spec["present"], TensorSpec)):
        return False
    return spec["present"].ndim == 1 and {each.shape[:1] for each in nest.flatten(spec)} == {spec["present"].shape}


def _is_graph(spec: Nest) -> bool:
    if not (isinstance(spec, dict) and spec.keys() == {"nodes", "edges"} and all(map(_is_list, spec.values()))):
        return False
    return nest.get_field(spec["edges"]["items"], "links") is not None


def _at(values: Nest, keys: _Keys) -> Any:
    return functools.reduce(operator.getitem, keys, values)


def _texts() -> set[_Keys]:
    """The keys of the text in the current run's observation. A spec alone does not tell text from other integers."""
    spaces = getattr(context.current().env, "gym_spaces", None)
    leaves = nest.flatten(leaves_of(spaces[0], "observation")) if spaces else []
    return {leaf.keys for leaf in leaves if leaf.is_text}


def _own_encoders(given: Any, spec: Nest) -> dict[_Keys, NetworkCtor]:
    if not isinstance(given, Mapping):
        return {} if given is None else {(): given}
    known = list(spec) if isinstance(spec, dict) else []
    for key in given.keys() - known:
        hint = did_you_mean(str(key), map(str, known))
        raise UserError(f"encoder_ctor names {key!r}, but the observation's keys are {known}.{hint}")
    return {(key,): ctor for key, ctor in given.items()}


class _Own(Field):
    def __init__(self, ctor: NetworkCtor, spec: Nest) -> None:
        super().__init__()
        self.network = build_network(ctor, "encoder", spec)
        if not nest.is_empty(state_spec_of(self.network)):
            raise UserError("this encoder_ctor must have no recurrent state. The default agent has its own memory.")
        self.size = sum(each.numel for each in nest.flatten(self.network.output_spec))

    def forward(self, values: Nest) -> Tensor:
        leaves = nest.flatten(self.network(values, ())[0])
        features = torch.cat([leaf.reshape(leaf.shape[0], -1).float() for leaf in leaves], 1)
        return functional.layer_norm(features, (self.size,)) if self.size >= _FEWEST_NORMALIZED else features

    @torch.no_grad()
    def sketch(self, values: Nest) -> Sketch:
        return Sketch([self(values)], [])
