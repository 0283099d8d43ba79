"""``Plain``: an ordinary ``nn.Module``, which takes and returns no state, as a network."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from alf_lite.checks.errors import UserError
from alf_lite.data import nest
from alf_lite.data.nest import Nest
from alf_lite.data.specs import TensorSpec
from alf_lite.data.steps import ACTION_MASK
from alf_lite.networks.masks import ActionMasks
from alf_lite.networks.projections import CategoricalProjectionNetwork, NormalProjectionNetwork, choices_of
from alf_lite.networks.roles import Role, without_mask


class Plain(nn.Module):
    """``joins`` gives a critic's observation and action to the module as one vector.

    ``unwraps`` takes away an action mask that has been put beside its features.
    """

    def __init__(self, module: nn.Module, role: Role, joins: bool, unwraps: bool = True) -> None:
        super().__init__()
        self.module, self._role, self._joins, self._unwraps = module, role, joins, unwraps
        self.head: nn.Module | None = None

    def forward(self, inputs: Nest, state: Nest = ()) -> tuple[Nest, Nest]:
        if self._role != "critic":
            output = self.module(without_mask(inputs) if self._unwraps else inputs)
        elif self._joins:
            output = self.module(torch.cat([leaf.reshape(leaf.shape[0], -1) for leaf in nest.flatten(inputs)], -1))
        else:
            output = self.module(*inputs)
        return (output if self.head is None else self.head(output, inputs)), state


class Reshaped(nn.Module):
    """Lets ``[B, 1]`` stand for ``[B]``, and a flat vector for any shape."""

    def __init__(self, spec: Nest) -> None:
        super().__init__()
        self._spec = spec

    def forward(self, output: Nest, inputs: Nest) -> Nest:
        pairs = zip(nest.flatten(output), nest.flatten(self._spec), strict=True)
        return nest.pack_sequence_as(self._spec, [leaf.reshape(leaf.shape[0], *spec.shape) for leaf, spec in pairs])


class Distributions(nn.Module):
    """Reads each tensor of an actor's output as logits or as a mean, and passes distributions on."""

    def __init__(self, example: Nest, input_spec: Nest, action_spec: Nest, squash: bool) -> None:
        super().__init__()
        self._action_spec = action_spec
        self._masks = ActionMasks(input_spec, action_spec)
        self.projections = nn.ModuleDict()
        for index, (leaf, spec) in enumerate(zip(nest.flatten(example), nest.flatten(action_spec), strict=True)):
            if isinstance(leaf, Tensor):
                self.projections[str(index)] = _without_layer(spec, squash)
            elif self._masks.has_mask(index):
                raise UserError(f"an actor must return logits, not a distribution, for {ACTION_MASK} to be applied.")

    def forward(self, output: Nest, inputs: Nest) -> Nest:
        parts, options = nest.flatten(output), self._masks.as_options(inputs)
        for name, project in self.projections.items():
            index = int(name)
            parts[index] = project(parts[index].reshape(parts[index].shape[0], -1), **options[index])[0]
        return nest.pack_sequence_as(self._action_spec, parts)


def parameters_shape(spec: TensorSpec) -> tuple[int, ...]:
    """The shape of the logits, or of the mean, for one action."""
    return (*spec.shape, choices_of(spec)[1]) if spec.is_discrete else spec.shape


def _without_layer(spec: TensorSpec, squash: bool) -> nn.Module:
    """The built-in head, with the module's own last layer in place of its linear one."""
    size = math.prod(parameters_shape(spec))
    head: Any = (
        CategoricalProjectionNetwork(size, spec)
        if spec.is_discrete
        else NormalProjectionNetwork(size, spec, squash=squash)
    )
    setattr(head, "logits" if spec.is_discrete else "mean", nn.Identity())
    return head
