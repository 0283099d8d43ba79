"""What works on any network: sequences, ensembles and target copies.

A network is an ``nn.Module`` called as ``net(inputs, state)``. A recurrent one has a ``state_spec``.
One whose ``forward`` also takes ``is_first`` is handed whole ``[T, B]`` sequences in one call.
"""

import copy
import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, Self

import torch
from torch import Tensor, nn

from alf_lite.compile import markers
from alf_lite.compile.scanning import scan
from alf_lite.config.arguments import Share, Size, checking_arguments
from alf_lite.nest import Nest
from alf_lite.networks.modes import regularizers
from alf_lite.ops import devices


def state_spec_of(network: nn.Module | None) -> Nest:
    """The spec of its recurrent state, or ``()`` if it has none.

    Args:
        network: any module.
    """
    return getattr(network, "state_spec", ())


def run_sequence(network: nn.Module, inputs: Nest, state: Nest, is_first: Tensor) -> Nest:
    """The outputs for ``[T, B]`` inputs, from ``state`` at step 0 and from zeros after each FIRST.

    Args:
        network: a module that maps ``(inputs, state)`` to ``(output, state)``.
        inputs, state, is_first: nests of ``[T, B, ...]`` and of ``[B, ...]`` tensors, and where episodes start.
    """
    if _takes_sequences(type(network).forward):
        return network(inputs, state, is_first=is_first)[0]
    return scan(network, inputs, state, is_first)


def call(network: nn.Module, inputs: Nest, state: Nest, is_first: Tensor | None) -> tuple[Nest, Nest]:
    """One step, or with ``is_first`` a sequence, which returns no state."""
    return network(inputs, state) if is_first is None else (run_sequence(network, inputs, state, is_first), ())


@functools.cache
def _takes_sequences(forward: Callable[..., Any]) -> bool:
    return "is_first" in inspect.signature(forward).parameters


class Ensemble(nn.Module):
    """Separately initialised networks whose outputs are stacked along a new last dimension.

    Args:
        make_network, size: a function that makes one, and how many to make.
    """

    def __init__(self, make_network: Callable[[], nn.Module], size: int) -> None:
        super().__init__()
        self.members = nn.ModuleList(make_network() for _ in range(size))
        self.state_spec = tuple(map(state_spec_of, self.members))

    def forward(self, inputs: Nest, state: Nest = (), is_first: Tensor | None = None) -> tuple[Tensor, Nest]:
        states = state or [()] * len(self.members)
        steps = [call(member, inputs, own, is_first) for member, own in zip(self.members, states, strict=True)]
        outputs, new_state = zip(*steps, strict=True)
        return torch.stack(outputs, -1), new_state


class TargetNetwork(nn.Module):
    """A frozen copy that moves ``tau`` of the way to its source on every ``period``-th ``soft_update``.

    Args:
        source: the network to copy.
        tau, period: the share of the way that it moves, and the calls between moves.
    """

    @checking_arguments
    def __init__(self, source: nn.Module, tau: Share, period: Size = 1) -> None:
        super().__init__()
        self.network = copy.deepcopy(source)
        self.state_spec = state_spec_of(source)
        self.tau, self._turns = tau, Turns(period)
        self._link(source)
        self.train()

    def relink(self, replaced: Mapping[nn.Module, nn.Module]) -> None:
        """Follow the source as it is now, or what has ``replaced`` it. One with other layers is copied anew."""
        source = replaced.get(self._sources[0], self._sources[0])
        layouts = [(repr(each), [weights.shape for weights in each.parameters()]) for each in (source, self.network)]
        if layouts[0] != layouts[1]:
            self.network = copy.deepcopy(source)
            self.train(self.training)
        self._link(source)

    def _link(self, source: nn.Module) -> None:
        self.network.requires_grad_(False)
        self._sources = [source]  # In a list, it is no submodule.
        self._parameter_lists = list(self.network.parameters()), list(source.parameters())
        self._copies_buffers = any(name in source.state_dict() for name, _ in source.named_buffers())

    def train(self, mode: bool = True) -> Self:
        """Its dropout and batch statistics are never on."""
        super().train(mode)
        for module in regularizers(self):
            module.training = False
        return self

    def forward(self, inputs: Nest, state: Nest = (), is_first: Tensor | None = None) -> tuple[Nest, Nest]:
        return call(self.network, inputs, state, is_first)

    @property
    def is_due(self) -> bool:
        """Whether the next ``soft_update`` moves it."""
        return self.is_due_every(self._turns.period)

    def is_due_every(self, period: int) -> bool:
        """Whether the next ``soft_update`` is a ``period``-th one, for what moves at another pace than it does."""
        return markers.branch(lambda: (self._turns.taken + 1) % period == 0)

    def soft_update(self) -> None:
        """Polyak averaging of the weights, if it is due. Buffers are copied."""
        # Where ``on_host`` returns a tensor, the same operations must serve the calls that move and those that do not.
        moves = markers.on_host(self._turns.take)
        if moves is False:
            return
        with torch.no_grad():
            if moves is True or self._turns.period == 1:
                devices.lerp_each(*self._parameter_lists, self.tau)
            else:
                for weights, goal in zip(*self._parameter_lists, strict=True):
                    weights.lerp_(goal, self.tau * moves)
            if self._copies_buffers:
                for own, theirs in zip(self.network.buffers(), self._sources[0].buffers(), strict=True):
                    own.copy_(theirs if moves is True else torch.where(moves, theirs, own))

    def catch_up(self) -> None:
        """Become a copy of its source at once."""
        self.network.load_state_dict(self._sources[0].state_dict())

    def get_extra_state(self) -> Tensor:
        return torch.tensor(self._turns.taken)

    def set_extra_state(self, state: Tensor | int) -> None:
        self._turns.set(int(state))


class Turns:
    """Counts calls, of which every ``period``-th is due. ``markers.on_host`` may change it, unlike a module."""

    def __init__(self, period: int) -> None:
        self.period = period
        self.set(0)

    def set(self, taken: int) -> None:
        self.taken, self.is_due = taken, (taken + 1) % self.period == 0

    def take(self) -> bool:
        """Count one more; returns whether that one was due."""
        was_due = self.is_due
        self.set(self.taken + 1)
        return was_due
