"""Networks that estimate the values of observations and of actions."""

from typing import Any

import torch
from torch import Tensor, nn

from alf_lite import nest
from alf_lite.config.arguments import NonNegative, Positive, Size, configurable
from alf_lite.nest import Nest
from alf_lite.networks.encoding import EncodingNetwork, Widths, plain_encoder
from alf_lite.networks.heads import ActionRange, choices_of
from alf_lite.networks.inputs import ConvParams
from alf_lite.networks.layers import Activation, ActivationName, Block, Cell, NoisyLinear
from alf_lite.specs import TensorSpec


@configurable
class CriticNetwork(nn.Module):
    """``Q(s, a)`` of inputs ``(observation, action)``, for a continuous action.

    The observation is encoded first, with any convolutions, ``observation_fc_layer_params`` and recurrent layers.
    The action, scaled to ±1, joins it before ``joint_fc_layer_params``, so the recurrent state never depends on it.
    With ``num_outputs``, there is one value for each choice of a further, discrete action.

    Args:
        input_tensor_spec: the specs of the observation and of the action.
        joint_fc_layer_params, observation_fc_layer_params: the widths of the layers after the action joins, and before.
        num_outputs: how many values it gives, if not one.
        conv_layer_params, activation, lstm_hidden_size, rnn_cell, block: as for ``EncodingNetwork``.
    """

    def __init__(
        self,
        input_tensor_spec: tuple[Nest, Nest],
        joint_fc_layer_params: Widths = (256, 256),
        observation_fc_layer_params: Widths = (),
        conv_layer_params: ConvParams | None = None,
        activation: ActivationName | Activation = "relu",
        lstm_hidden_size: Widths = None,
        rnn_cell: Cell = "lstm",
        num_outputs: Size | None = None,
        block: Block = "plain",
    ) -> None:
        super().__init__()
        observation_spec, action_spec = input_tensor_spec
        before = conv_layer_params, observation_fc_layer_params, activation, lstm_hidden_size, rnn_cell
        self.encoder = EncodingNetwork(observation_spec, *before, orthogonal_init=False, block=block)
        self.state_spec, self._squeezes = self.encoder.state_spec, num_outputs is None
        self.ranges: Any = nn.ModuleList(ActionRange(spec) for spec in nest.flatten(action_spec))
        joint_spec = TensorSpec((self.encoder.feature_size + sum(spec.numel for spec in nest.flatten(action_spec)),))
        self.joint = plain_encoder(joint_spec, None, joint_fc_layer_params, activation, block)
        self.value = self.joint.output_layer(num_outputs or 1, 1.0)

    def forward(self, inputs: Nest, state: Nest = (), is_first: Tensor | None = None) -> tuple[Tensor, Nest]:
        features, state = self.encoder(inputs[0], state, is_first)
        pairs = zip(self.ranges, nest.flatten(inputs[1]), strict=True)
        actions = [bounds.to_unit(leaf).reshape(*features.shape[:-1], -1) for bounds, leaf in pairs]
        values = self.value(self.joint(torch.cat([features, *actions], -1))[0])
        return values.squeeze(-1) if self._squeezes else values, state


@configurable
class QNetwork(EncodingNetwork):
    """``[..., actions]`` values of a discrete action, or ``[..., actions, num_atoms]`` logits for C51.

    Other arguments are ``EncodingNetwork``'s.

    Args:
        input_tensor_spec, action_spec: the specs of the observation and of the action.
        dueling: add a state value to centred advantages.
        noisy: put noise in the output layer and, with plain blocks, in the last hidden layer.
        num_atoms: above 1, the size of each action's distribution of returns.
    """

    def __init__(
        self,
        input_tensor_spec: Nest,
        action_spec: TensorSpec,
        dueling: bool = False,
        noisy: bool = False,
        num_atoms: Size = 1,
        **kwargs: Any,
    ) -> None:
        super().__init__(input_tensor_spec, **kwargs)
        self._dueling, self._num_atoms = dueling, num_atoms
        size = (choices_of(action_spec)[1] + dueling) * num_atoms
        self.values = NoisyLinear(self.feature_size, size) if noisy else self.output_layer(size, 0.01)
        if noisy and self.layers:
            last: Any = self.layers[-1]
            self.layers[-1] = NoisyLinear(last.in_features, last.out_features)

    def head(self, features: Tensor, inputs: Nest) -> Tensor:
        values, axis = self.values(features), -1
        if self._num_atoms > 1:
            values, axis = values.unflatten(-1, (-1, self._num_atoms)), -2
        if self._dueling:
            value, advantages = values.split([1, values.shape[axis] - 1], axis)
            values = value + advantages - advantages.mean(axis, keepdim=True)
        return values


@configurable
class ValueNetwork(EncodingNetwork):
    """The value of an observation, ``V(s)``.

    Args:
        input_tensor_spec: the specs of the observation.
        output_scale: it is predicted in this unit, so that large returns need no large weights.
        output_gain: the scale of the last layer's starting weights, with ``orthogonal_init``. With 0, every value
            starts at 0, so a policy does not follow the noise of random values before it has found a reward.
    """

    def __init__(
        self, input_tensor_spec: Nest, output_scale: Positive = 1.0, output_gain: NonNegative = 1.0, **kwargs: Any
    ) -> None:
        super().__init__(input_tensor_spec, **kwargs)
        self.value, self._output_scale = self.output_layer(1, output_gain), output_scale

    def head(self, features: Tensor, inputs: Nest) -> Tensor:
        value = self.value(features).squeeze(-1)
        return value if self._output_scale == 1 else value * self._output_scale
