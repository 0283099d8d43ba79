"""``MirrorSymmetric``: make any actor or value network treat left and right alike."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from alf_lite import context, nest
from alf_lite.config.arguments import configurable
from alf_lite.data_structures import MirrorMap, declared_by
from alf_lite.errors import UserError
from alf_lite.nest import Nest
from alf_lite.networks.network import call, state_spec_of
from alf_lite.ops import tensors
from alf_lite.specs import TensorSpec


@configurable
class MirrorSymmetric(nn.Module):
    """Averages a network over an observation and its mirror image.

    A value becomes ``(v(s) + v(M s)) / 2``. Given an ``action_spec``, the network is an actor: its action,
    mean or logits become ``(f(s) + M_a f(M s)) / 2``, and its standard deviation likewise without the signs.
    ``mirror_map`` defaults to the one that the current environment declares.

    Args:
        input_tensor_spec, action_spec: the specs of the observation, which is one vector, and of an actor's action.
        network_ctor: makes the network that is averaged.
        mirror_map: how an observation and an action are mirrored.
    """

    observation_mirror: Tensor
    action_mirror: Tensor
    action_order: Tensor

    def __init__(
        self,
        input_tensor_spec: TensorSpec,
        action_spec: Nest = None,
        network_ctor: Callable[..., nn.Module] | None = None,
        mirror_map: MirrorMap | None = None,
    ) -> None:
        super().__init__()
        if network_ctor is None or not isinstance(input_tensor_spec, TensorSpec) or input_tensor_spec.ndim != 1:
            raise UserError("MirrorSymmetric needs a network_ctor, and an observation that is one vector.")
        self._is_actor = action_spec is not None
        self.network = network_ctor(input_tensor_spec, *[action_spec] * self._is_actor)
        inner = state_spec_of(self.network)
        self.state_spec = () if nest.is_empty(inner) else (inner, inner)
        mirror_map = mirror_map or declared_by(context.get_env())
        action_mirror = torch.tensor(mirror_map.action_matrix())
        observation_mirror = torch.tensor(mirror_map.observation_matrix(input_tensor_spec.numel))
        self.register_buffer("observation_mirror", observation_mirror, persistent=False)
        self.register_buffer("action_mirror", action_mirror, persistent=False)
        self.register_buffer("action_order", action_mirror.abs(), persistent=False)

    def forward(self, inputs: Tensor, state: Nest = (), is_first: Tensor | None = None) -> tuple[Nest, Nest]:
        # The two views go through the network as one batch of twice the size.
        axis = 0 if is_first is None else 1
        both = torch.cat([inputs, inputs @ self.observation_mirror], axis)
        is_first = None if is_first is None else torch.cat([is_first, is_first], 1)
        output, inner = call(self.network, both, tensors.concat(state, 0) if self.state_spec else (), is_first)
        if self.state_spec and is_first is None:
            state = tuple(nest.map_structure(lambda leaf, half=half: _halves(leaf, 0)[half], inner) for half in (0, 1))
        leaves, build = tensors.take_apart(output)
        # The first tensor is the action, the mean or the logits; what follows is a spread, with no sign.
        matrices: list[Any] = [self.action_mirror, *[self.action_order] * (len(leaves) - 1)]
        averages = []
        for leaf, matrix in zip(leaves, matrices, strict=True):
            plain, mirrored = _halves(leaf, axis)
            averages.append(plain.lerp(mirrored @ matrix if self._is_actor else mirrored, 0.5))
        return build(averages), state


def _halves(values: Tensor, axis: int) -> tuple[Tensor, Tensor]:
    """``chunk(2)``, in a form that exports to ONNX with any batch size."""
    pair = values.unflatten(axis, (2, -1))
    return pair.select(axis, 0), pair.select(axis, 1)
