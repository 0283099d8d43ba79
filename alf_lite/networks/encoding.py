"""``EncodingNetwork``: from any nest of inputs to one vector of features."""

import copy
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Annotated, Any

import torch
from torch import Tensor, nn

from alf_lite import context, nest
from alf_lite.config.arguments import Kind, Size, configurable
from alf_lite.errors import UserError, did_you_mean
from alf_lite.nest import Nest
from alf_lite.networks import layers
from alf_lite.networks.adapter import adapted
from alf_lite.networks.inputs import ConvParams, input_encoder
from alf_lite.networks.layers import Activation, ActivationName, Block, Cell
from alf_lite.networks.network import state_spec_of
from alf_lite.networks.recurrent import Recurrent
from alf_lite.ops import devices
from alf_lite.specs import TensorSpec

#: The width of one layer, or of each of several.
Widths = Size | Sequence[Size] | None

_IS_MADE = Kind("a function, or @NestSum() with the parentheses", lambda each: not isinstance(each, type))
Combiner = Annotated[Callable[..., Tensor], _IS_MADE]
_MOST_WEIGHTS = 2**31
# In a narrower layer, converting to bfloat16 costs about as much as it saves, unless it trains on very many rows.
_WIDE, _NARROW, _MANY_ROWS = 256, 64, 2048


@configurable
class EncodingNetwork(nn.Module):
    """Each input is made a vector; these are joined and pass through dense layers, then any recurrent ones.

    Bounded integers are one-hot encoded, digit by digit if they have many levels, and bytes are divided by their
    upper bound. An input of two to four dimensions may be an image.

    Args:
        input_tensor_spec: a nest of specs.
        conv_layer_params: ``(filters, kernel, stride[, padding])`` for each convolution over an image.
            By default an image at least 36 wide and high gets DQN's three, and a smaller one none.
        fc_layer_params: the widths of the dense layers.
        activation: ``relu``, ``tanh``, ``elu``, ``silu``, ``gelu`` or a function.
        lstm_hidden_size: the width of a recurrent layer, or of each of several.
        rnn_cell: ``lstm`` or ``gru``.
        orthogonal_init: orthogonal weights, in place of torch's initialisation.
        block: what each of ``fc_layer_params`` is. ``plain`` is a layer and its activation, ``layer_norm`` and
            ``batch_norm`` add that normalisation, and ``residual`` is SimBa's block, with a layer norm after the last.
        input_preprocessors: a nest like the input's, whose entries make their fields' vectors. Each is
            ``EmbeddingPreprocessor``, or any encoder that ``build_network`` takes. A field that is left out, or has
            ``None``, is read as usual.
        preprocessing_combiner: from the nest of those vectors to one, such as ``NestSum()``. The default joins them.
    """

    def __init__(
        self,
        input_tensor_spec: Nest,
        conv_layer_params: ConvParams | None = None,
        fc_layer_params: Widths = (64, 64),
        activation: ActivationName | Activation = "relu",
        lstm_hidden_size: Widths = None,
        rnn_cell: Cell = "lstm",
        orthogonal_init: bool = True,
        block: Block = "plain",
        input_preprocessors: Nest = None,
        preprocessing_combiner: Combiner | None = None,
    ) -> None:
        super().__init__()
        self.input_tensor_spec, self.activation = input_tensor_spec, layers.activation_named(activation)
        # Recurrent layers and heads stay in float32, where a value or a log-probability needs its digits.
        self._orthogonal_init, self._mixing = orthogonal_init, context.current().config.mixed_precision
        gain = math.sqrt(2) if orthogonal_init else None
        # With no bias, an observation of zeros would leave every ReLU without a gradient.
        bias = 0.01 if activation in ("relu", torch.relu) else 0.0
        preprocessors = _for_each_field(input_preprocessors, input_tensor_spec)
        parts = [
            input_encoder(spec, conv_layer_params, self.activation, gain) if own is None else _Preprocessed(own, spec)
            for spec, own in zip(nest.flatten(input_tensor_spec), preprocessors, strict=True)
        ]
        self.parts, size = nn.ModuleList(parts), sum(part.size for part in parts)
        is_module = isinstance(preprocessing_combiner, nn.Module)
        self.combiner = copy.deepcopy(preprocessing_combiner) if is_module else preprocessing_combiner
        if self.combiner is not None:
            size = self._combined([torch.zeros(2, part.size) for part in parts]).shape[-1]
        widths = _widths(size, "fc_layer_params", fc_layer_params)
        pairs = itertools.pairwise(widths) if block == "plain" else ()
        self.layers = nn.ModuleList(layers.initialized(nn.Linear(*pair), gain, bias) for pair in pairs)
        is_normalized = block != "plain" and len(widths) > 1
        self.blocks = layers.normalized_stack(block, widths, self.activation, gain) if is_normalized else None
        widths = _widths(widths[-1], "lstm_hidden_size", lstm_hidden_size)
        self.memory = nn.ModuleList(Recurrent(*pair, rnn_cell) for pair in itertools.pairwise(widths))
        self.feature_size = widths[-1]
        self.output_spec: Nest = TensorSpec((self.feature_size,))
        self.state_spec = tuple(layer.state_spec for layer in self.memory)

    def forward(self, inputs: Nest, state: Nest = (), is_first: Tensor | None = None) -> tuple[Nest, Nest]:
        if self._mixing is True and self.training and devices.has_bfloat16(device := nest.flatten(inputs)[0].device):
            with torch.autocast(device.type, torch.bfloat16, cache_enabled=False):
                features = self._features(inputs).float()
        else:
            features = self._features(inputs)
        if self.state_spec:
            new_state = []
            for layer, own in zip(self.memory, state or [()] * len(self.memory), strict=False):
                features, own = layer(features, own, is_first)
                new_state.append(own)
            state = tuple(new_state) if new_state else state
        return self.head(features, inputs), state

    def _features(self, inputs: Nest) -> Tensor:
        # Calling forward directly skips nn.Module's hook machinery, a third of a small layer's time.
        leaves = [inputs] if isinstance(inputs, Tensor) else nest.flatten(inputs)
        vectors = [part.forward(leaf) for part, leaf in zip(self.parts, leaves, strict=True)]
        features = self._combined(vectors)
        if not (dense := [*self.layers]) and self.blocks is None:
            return features
        # On more than two dimensions, each layer would reshape by itself, forwards and backwards.
        *outer, size = features.shape
        features = features if len(outer) == 1 else features.reshape(-1, size)
        for layer in dense:
            if self._mixing == "auto" and layer is not dense[0] and self._gains_from_bfloat16(layer, features.shape[0]):
                with torch.autocast("cpu", torch.bfloat16, cache_enabled=False):
                    features = layer(features).float()
            else:
                features = layer(features)
            features = self.activation(features)
        features = features if self.blocks is None else self.blocks(features)
        return features if len(outer) == 1 else features.view(*outer, -1)

    def _gains_from_bfloat16(self, layer: Any, rows: int) -> bool:
        least = _NARROW if rows >= _MANY_ROWS and torch.is_grad_enabled() else _WIDE
        is_wide = isinstance(layer, nn.Linear) and min(layer.weight.shape) >= least
        return is_wide and self.training and layer.weight.is_cpu and devices.has_quick_bfloat16()

    def _combined(self, vectors: list[Tensor]) -> Tensor:
        if self.combiner is not None:
            return self.combiner(nest.pack_sequence_as(self.input_tensor_spec, vectors))
        return vectors[0] if len(vectors) == 1 else torch.cat(vectors, -1)

    def head(self, features: Tensor, inputs: Nest) -> Nest:
        """The output for these features; subclasses override it."""
        return features

    def output_layer(self, size: int, gain: float) -> nn.Module:
        return layers.initialized(nn.Linear(self.feature_size, size), gain if self._orthogonal_init else None)


@configurable
class EmbeddingPreprocessor(nn.Module):
    """One field as ``embedding_dim`` numbers. For an integer, that is a learned vector for each of its values.

    The layers in front of the last, linear one are an ``EncodingNetwork``'s.

    Args:
        input_tensor_spec, embedding_dim: the spec of the field, and the size of the output.
        conv_layer_params, fc_layer_params, activation: as for ``EncodingNetwork``.
        last_activation: applied to the output.
    """

    def __init__(
        self,
        input_tensor_spec: TensorSpec,
        embedding_dim: Size = 32,
        conv_layer_params: ConvParams | None = None,
        fc_layer_params: Widths = (),
        activation: ActivationName | Activation = "relu",
        last_activation: ActivationName | Activation | None = None,
    ) -> None:
        super().__init__()
        self.encoder = plain_encoder(input_tensor_spec, conv_layer_params, fc_layer_params, activation)
        self.embedding = nn.Linear(self.encoder.feature_size, embedding_dim)
        self._last_activation: Any = last_activation and layers.activation_named(last_activation)
        self.output_spec = TensorSpec((embedding_dim,))

    def forward(self, inputs: Tensor, state: Nest = ()) -> tuple[Tensor, Nest]:
        features = self.embedding(self.encoder(inputs)[0])
        return self._last_activation(features) if self._last_activation else features, state


def plain_encoder(
    spec: Nest, convolutions: ConvParams | None, widths: Widths, activation: Any, block: str = "plain"
) -> EncodingNetwork:
    """For the inside of another network: a conf's bindings on ``EncodingNetwork`` do not reach it."""
    return EncodingNetwork(spec, convolutions, widths, activation, None, "lstm", False, block, None, None)


def _widths(input_size: int, name: str, sizes: int | Sequence[int] | None) -> list[int]:
    widths = [input_size, *([sizes] if isinstance(sizes, int) else sizes or ())]
    if any(before * after > _MOST_WEIGHTS for before, after in itertools.pairwise(widths)):
        raise UserError(f"{name} {sizes!r} asks for a layer of more than {_MOST_WEIGHTS} weights.")
    return widths


class _Preprocessed(nn.Module):
    """Makes a vector of ``size`` numbers from a field, with any leading dimensions."""

    def __init__(self, ctor: Any, spec: TensorSpec) -> None:
        super().__init__()
        self.network, self._shape = adapted(ctor, "encoder", spec), spec.shape
        if not (isinstance(self.network.output_spec, TensorSpec) and nest.is_empty(state_spec_of(self.network))):
            raise UserError(
                f"an input preprocessor must return one tensor and have no recurrent state, unlike {ctor!r}."
            )
        self.size = self.network.output_spec.numel

    def forward(self, values: Tensor) -> Tensor:
        features, _ = self.network(values.reshape(-1, *self._shape), ())
        return features.reshape(*values.shape[: values.ndim - len(self._shape)], self.size).float()


def _for_each_field(given: Nest, spec: Nest, path: str = "input_preprocessors") -> list[Any]:
    """The preprocessor, or ``None``, of each leaf of ``spec``. One that stands for a nest serves all its leaves."""
    if given is None or callable(given):
        return [given] * len(nest.flatten(spec))
    if isinstance(given, dict) and isinstance(spec, dict):
        for key in given.keys() - spec.keys():
            hint = did_you_mean(str(key), map(str, spec))
            raise UserError(f"{path} names {key!r}, but the input has {sorted(spec, key=str)}.{hint}")
        keys = nest.structure(spec).entries()
        return [each for key in keys for each in _for_each_field(given.get(key), spec[key], f"{path}[{key!r}]")]
    if isinstance(given, list | tuple) and isinstance(spec, list | tuple) and len(given) == len(spec):
        return [each for at, part in enumerate(spec) for each in _for_each_field(given[at], part, f"{path}[{at}]")]
    raise UserError(f"{path} must be shaped like the input, which is {spec}; not {given!r}.")
