"""``StackedMlp``: several small networks of one shape, computed as one batched product, and an actor made of one."""

import itertools
import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from alf_lite.config.arguments import Size
from alf_lite.ops.distributions import SquashedNormal, rsample_with_log_prob


class StackedLinear(nn.Module):
    """From ``[B, inputs]`` or ``[count, B, inputs]`` to ``[count, B, outputs]``.

    The weights start uniform within ``±gain / sqrt(fan_in)``, and ``fan_in`` is by default ``inputs``.
    """

    #: Whether it may go unused, so that ``check_algorithm`` expects no gradient in it.
    is_spare = False

    def __init__(
        self, count: int, inputs: int, outputs: int, gain: float = 1.0, bias: bool = True, fan_in: int = 0
    ) -> None:
        super().__init__()
        limit = gain / math.sqrt(fan_in or max(inputs, 1))
        self.weight = nn.Parameter(torch.empty(count, inputs, outputs).uniform_(-limit, limit))
        self.bias = nn.Parameter(torch.empty(count, 1, outputs).uniform_(-limit, limit)) if bias else None

    def forward(self, inputs: Tensor) -> Tensor:
        weight = self.weight
        product = inputs.expand(weight.shape[0], -1, -1).bmm(weight)
        return product if self.bias is None else product + self.bias


class StackedMlp(nn.Module):
    """Layers with a layer norm and a ReLU each, in ``count`` separately initialised copies.

    The first layer is apart, so that ``project`` can serve several calls of ``forward`` that differ in their action.

    Args:
        count: the number of copies.
        feature_size, memory_size, action_size: the sizes of the three inputs. The memory's weights start at 0, so it
            can be given from any time on.
        widths: those of the layers.
    """

    def __init__(
        self, count: Size, feature_size: int, widths: Sequence[Size], memory_size: int = 0, action_size: int = 0
    ) -> None:
        super().__init__()
        first, fan_in = widths[0], feature_size + action_size
        self.features = StackedLinear(count, feature_size, first, fan_in=fan_in)
        self.memory = StackedLinear(count, memory_size, first, gain=0.0, bias=False)
        self.memory.is_spare = True
        self.action = StackedLinear(count, action_size, first, bias=False, fan_in=fan_in) if action_size else None
        self.layers = nn.ModuleList(StackedLinear(count, *pair) for pair in itertools.pairwise(widths))

    def project(self, features: Tensor, memory: Tensor | None = None) -> Tensor:
        """``[B, ...]`` inputs as ``[count, B, width]``."""
        projected = self.features.forward(features)
        return projected if memory is None else projected + self.memory.forward(memory)

    def forward(self, projected: Tensor, action: Tensor | None = None) -> Tensor:
        hidden = activated(projected if self.action is None or action is None else projected + self.action(action))
        for layer in self.layers:
            hidden = activated(layer.forward(hidden))
        return hidden


class GaussianActor(nn.Module):
    """A ``StackedMlp`` of one copy, which gives a Gaussian whose tanh is an action within ±1.

    Args:
        feature_size, memory_size, action_size: the sizes of the two inputs, and of the action.
        widths: those of the hidden layers.
    """

    def __init__(self, feature_size: int, widths: Sequence[Size], memory_size: int, action_size: Size) -> None:
        super().__init__()
        self.body = StackedMlp(1, feature_size, widths, memory_size)
        self.output = StackedLinear(1, widths[-1], 2 * action_size, gain=0.01)

    def forward(self, features: Tensor, memory: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The mean, and a standard deviation from ``exp(-5)`` to ``exp(1)``."""
        output = self.output.forward(self.body.forward(self.body.project(features, memory)))[0]
        loc, spread = output.split(output.shape[1] // 2, 1)
        return loc, (3 * (spread + 0.5).tanh() - 2).exp()

    def sample(self, features: Tensor, memory: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """A reparameterised action, and the policy's entropy as that sample estimates it."""
        loc, scale = self(features, memory)
        policy = SquashedNormal(loc, scale, torch.zeros_like(loc[0]), torch.ones_like(loc[0]))
        action, log_prob = rsample_with_log_prob(policy, 1)
        return action, -log_prob


def activated(values: Tensor) -> Tensor:
    """A layer norm without weights of its own, and a ReLU."""
    return functional.layer_norm(values, values.shape[-1:]).relu()
