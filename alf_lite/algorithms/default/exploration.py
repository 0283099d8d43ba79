"""Exploration: noise that is held over several steps, and a bonus for new states."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from alf_lite.networks.actions import ActionLayout, best_allowed
from alf_lite.specs import TensorSpec

_CELLS, _CELLS_OF_AN_EPISODE = 65_521, 2039
_DIRECTIONS, _CELLS_PER_DEVIATION = 5, 2.0
_LARGEST_BONUS = 50.0


class NoiseState(NamedTuple):
    """The steps for which a draw still holds, and that draw: Gaussian ``noise``, and random ``scores`` of choices."""

    noise_steps: Any = ()
    noise: Any = ()
    score_steps: Any = ()
    scores: Any = ()


class HeldNoise:
    """Each draw is kept for ``k`` steps with a chance of ``1 / (k (k + 1))``, so that some go far.

    For discrete actions, that is the temporally extended epsilon-greedy of Dabney et al. (2021).

    Args:
        actions: the layout of the action.
    """

    def __init__(self, actions: ActionLayout) -> None:
        self.state_spec = NoiseState()
        if actions.size:
            self.state_spec = NoiseState(TensorSpec((1,)), TensorSpec((actions.size,)))
        if actions.entries:
            steps, scores = TensorSpec((actions.entries, 1)), TensorSpec((actions.entries, actions.choices))
            self.state_spec = self.state_spec._replace(score_steps=steps, scores=scores)

    def advanced(self, state: NoiseState, epsilon: Any, longest: int) -> NoiseState:
        """The next state. A random choice begins with the chance ``epsilon``, and lasts up to ``longest``."""
        noise_steps, noise, steps, scores = state
        if isinstance(noise, Tensor):
            is_over = noise_steps <= 1
            noise = torch.where(is_over, torch.randn_like(noise), noise)
            noise_steps = torch.where(is_over, _durations(noise_steps, longest), noise_steps - 1)
        if isinstance(scores, Tensor):
            begins = (steps <= 1) & (torch.rand_like(steps) < epsilon)
            scores = torch.where(begins, torch.rand_like(scores), scores)
            steps = torch.where(begins, _durations(steps, longest), steps - 1)
        return NoiseState(noise_steps, noise, steps, scores)

    def choices(self, state: NoiseState, greedy: Tensor, allowed: Tensor | None) -> Tensor:
        """``[B, entries]``: the held choice where there is one, and else the ``greedy`` one."""
        return torch.where(state.score_steps[..., 0] > 0, best_allowed(state.scores, allowed), greedy)


def _durations(like: Tensor, longest: int) -> Tensor:
    return torch.rand_like(like).clamp(min=1 / longest).reciprocal().floor()


class Novelty(nn.Module):
    """A bonus for an episode's first step in a cell, which is larger the fewer episodes have been there.

    Observations share a cell if their symbols are equal and their numbers are near.

    Args:
        numbers, symbols: the sizes of the two inputs.
    """

    directions: Tensor
    codes: Tensor
    counts: Tensor

    def __init__(self, numbers: int, symbols: int) -> None:
        super().__init__()
        few = numbers <= _DIRECTIONS
        directions = torch.eye(numbers) if few else torch.randn(numbers, _DIRECTIONS) / numbers**0.5
        self.register_buffer("directions", _CELLS_PER_DEVIATION * directions)
        self.register_buffer("codes", _CELLS * torch.rand(directions.shape[1] + symbols) / max(symbols, 1) ** 0.5)
        self.register_buffer("counts", torch.zeros(_CELLS))
        self.state_spec = TensorSpec((_CELLS_OF_AN_EPISODE,), torch.bool)

    def forward(self, numbers: Tensor, symbols: Tensor, visited: Tensor) -> tuple[Tensor, Tensor]:
        """For ``[B, n]`` inputs: each one's cell, or -1 if its episode has been there; and the next state."""
        features = torch.cat([(numbers @ self.directions).floor(), symbols], 1)
        cell = (features * self.codes).sum(1, keepdim=True).floor().long() % _CELLS
        place = cell % _CELLS_OF_AN_EPISODE
        return cell.masked_fill(visited.gather(1, place), -1)[:, 0].int(), visited.scatter(1, place, True)

    def observe(self, cells: Tensor) -> None:
        """Count what ``forward`` has returned, each step once."""
        self.counts.index_add_(0, cells.flatten().clamp(min=0), (cells.flatten() >= 0).float())

    def bonus(self, cells: Tensor) -> Tensor:
        """For a batch of those, by the counts as they are now. Its mean over the batch is at most 1."""
        bonus = (cells >= 0) * self.counts[cells.clamp(min=0).long()].clamp(min=1).rsqrt()
        return (bonus / bonus.mean().clamp(min=1e-6)).clamp(max=_LARGEST_BONUS)
