"""Memory that needs no training, and the test of whether a task needs it."""

import collections
import itertools
import math
from typing import Any

import torch
from torch import Tensor, nn

from alf_lite import nest
from alf_lite.data_structures import Experience
from alf_lite.networks.stacked import StackedLinear
from alf_lite.optimizers.base import AdamW, ParameterGroup
from alf_lite.specs import TensorSpec
from alf_lite.transformers.base import presence

_MOST_OBSERVED, _MOST_ACTED = 24, 8
_DELAYS = 4
# A trace that never moves keeps the episode's first input.
_TRACE_RATES = (1 / 4, 1 / 16, 1 / 64, 0.0)
_LIMIT, _LEAST_SPREAD = 8.0, 0.02
_FIRST_TEST, _LEAST_GAIN = 1000, 0.3
_FIT_WIDTH, _FIT_STEPS, _FIT_BATCH, _FIT_CHECKS = 64, 200, 128, 5
_FEWEST_FITTED, _MOST_FITTED = 64, 4096
_FEWEST_SURPRISES = 100


class MemoryTraces(nn.Module):
    """A linear recurrent cell with fixed weights: the last four inputs, three running means, and the first input.

    Its input is the observation and the action before it, each projected at random if it is large. Since nothing
    in it learns, an output that is stored in replay never goes stale, and single steps can be trained on.

    Args:
        observation_size, action_size: the sizes of the two inputs.
    """

    projection: Tensor
    rates: Tensor
    center: Tensor
    spread: Tensor

    def __init__(self, observation_size: int, action_size: int) -> None:
        super().__init__()
        parts = _projection(observation_size, _MOST_OBSERVED), _projection(action_size, _MOST_ACTED)
        self.register_buffer("projection", torch.block_diag(*parts))
        self.register_buffer("rates", torch.tensor(_TRACE_RATES)[:, None], persistent=False)
        slots, width = _DELAYS + len(_TRACE_RATES), self.projection.shape[1]
        self.size, self.state_spec = slots * width, TensorSpec((slots, width))
        self.register_buffer("center", torch.zeros(self.size))
        self.register_buffer("spread", torch.ones(self.size))

    def forward(self, observation: Tensor, action: Tensor, is_first: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        """``[B, size]`` half-precision differences from the present input, which show motion; and the next state."""
        now = (torch.cat([observation, action * ~is_first[:, None]], 1) @ self.projection)[:, None]
        state = torch.where(is_first[:, None, None], now, state)
        traces = state[:, _DELAYS:].lerp(now, self.rates)
        return (state - now).flatten(1).half(), torch.cat([now, state[:, : _DELAYS - 1], traces], 1)

    def standardized(self, memory: Tensor) -> Tensor:
        """Its outputs as a network should read them."""
        return ((memory.float() - self.center) / self.spread).clamp(-_LIMIT, _LIMIT)

    def fit(self, memory: Tensor) -> None:
        """Have ``standardized`` go by these ``[N, size]`` outputs."""
        spread = memory.float().std(0)
        self.center.copy_(memory.float().mean(0))
        self.spread.copy_(spread.clamp(min=_LEAST_SPREAD * spread.mean()).clamp(min=1e-6))


def _projection(size: int, most: int) -> Tensor:
    return torch.eye(size) if size <= most else torch.randn(size, most) / math.sqrt(size)


class MemoryNeed:
    """When the need for memory is tested, and what was found. ``markers`` may use it, unlike a module's attributes.

    Args:
        is_certain: memory is used from the start.
    """

    def __init__(self, is_certain: bool) -> None:
        self._is_certain, self._updates, self._next_test = is_certain, 0, _FIRST_TEST
        #: The environment steps at the last test, and the larger of its ``history_gain`` and ``repeat_gain``.
        self.tested_at, self.gain = 0, 0.0

    def is_shown(self) -> bool:
        return self._is_certain or self.gain > _LEAST_GAIN

    def count_update(self) -> None:
        self._updates += 1

    def is_test_due(self) -> bool:
        """It is whenever the updates have doubled."""
        return self._updates >= self._next_test and not self.is_shown()

    def record(self, env_steps: int, gain: float) -> None:
        self._next_test, self.tested_at, self.gain = 2 * self._updates, env_steps, round(max(gain, 0), 3)

    def reason(self) -> str:
        found = f"At step {self.tested_at:,}, history explained {self.gain:.0%} more of what followed a step"
        return f"{found} than the observation alone did. Memory is added above {_LEAST_GAIN:.0%}."

    def state(self) -> Tensor:
        return torch.tensor([self._updates, self._next_test, self.tested_at, round(1000 * self.gain)])

    def load(self, state: Tensor) -> None:
        self._updates, self._next_test, self.tested_at, thousandths = state.tolist()
        self.gain = thousandths / 1000


def history_gain(present: Tensor, history: Tensor, action: Tensor, errors: Tensor, is_held_out: Tensor) -> float:
    """The share of the errors' variance that history explains and the present does not, on held-out steps.

    It is measured on all steps, and on the sixteenth with the largest errors, since history may matter at few steps.
    The result is the larger of the two. Where the errors are independent of history given the present, both are near 0.

    Args:
        present, history, action: ``[N, n]`` features of about unit size.
        errors, is_held_out: ``[N]`` numbers, and the steps to test on. Neighbouring steps must be on the same side.
    """
    errors = errors - errors.median()
    largest, some = errors.abs().topk(len(errors) // 16).indices, slice(_MOST_FITTED)
    columns = present, history, action, errors, is_held_out
    return max(_gain(*(each[rows] for each in columns)) for rows in (some, largest))


def repeat_gain(steps: Experience) -> float:
    """How much better its own episode predicts what follows a repeated observation and action than other episodes do.

    It is 0 where the observation holds the whole state, and 1 where hidden state fixes the outcome. A greedy policy
    without memory then walks in circles, which hardly shows in its critics' errors.

    Args:
        steps: consecutive ``[T, B]`` steps.
    """
    seen, done = _identities(steps.observation), _identities(steps.action)
    goes_on = (presence(steps) & ~steps.is_last()).T.tolist()
    # For each observation and action: what followed it in each episode.
    outcomes: dict[Any, dict[Any, list[int]]] = collections.defaultdict(lambda: collections.defaultdict(list))
    for env, flags in enumerate(goes_on):
        episode = 0
        for time, flag in enumerate(flags[:-1]):
            if flag:
                outcomes[seen[env][time], done[env][time]][env, episode].append(seen[env][time + 1])
            episode += not flag
    own = others = 0.0
    for episodes in (each.values() for each in outcomes.values() if len(each) > 1):
        firsts = collections.Counter(each[0] for each in episodes)
        for first, before, after in ((each[0], *pair) for each in episodes for pair in itertools.pairwise(each)):
            own += after != before
            others += 1 - (firsts[before] - (first == before)) / (len(episodes) - 1)
    return 1 - own / others if others >= _FEWEST_SURPRISES else 0.0


def _identities(values: nest.Nest) -> list[list[int]]:
    """For each environment and time, a number that only equal values share."""
    leaves, known = [leaf.transpose(0, 1).numpy(force=True) for leaf in nest.flatten(values)], dict[bytes, int]()
    return [
        [known.setdefault(b"".join(part.tobytes() for part in step), len(known)) for step in zip(*own, strict=True)]
        for own in zip(*leaves, strict=True)
    ]


def _gain(present: Tensor, history: Tensor, action: Tensor, errors: Tensor, is_held_out: Tensor) -> float:
    """Two small networks are fitted, one without the history. Each gives a constant, and slopes along the action."""
    trained, tested = (~is_held_out).nonzero()[:, 0], is_held_out.nonzero()[:, 0]
    if min(len(trained), len(tested)) < _FEWEST_FITTED:
        return 0.0
    target = (errors / errors.abs().quantile(0.9).clamp(min=1e-12)).tanh()
    target = (target - target.mean()) / target.std().clamp(min=1e-12)
    inputs, factors = torch.cat([present, action, history], 1), torch.cat([torch.ones_like(action[:, :1]), action], 1)
    sees = torch.ones(2, 1, inputs.shape[1], device=inputs.device)
    sees[0, :, inputs.shape[1] - history.shape[1] :] = 0
    widths = inputs.shape[1], _FIT_WIDTH, factors.shape[1]
    network = nn.Sequential(StackedLinear(2, *widths[:2]), nn.ReLU(), StackedLinear(2, *widths[1:])).to(inputs.device)
    fixed: dict[str, Any] = {"betas": (0.9, 0.99), "eps": 1e-8, "gradient_clipping": None}
    group = ParameterGroup(AdamW(5e-3, 0.3, **fixed), list(network.parameters()), None)

    def misses(rows: Tensor) -> Tensor:
        return ((network(inputs[rows] * sees) * factors[rows]).sum(-1) - target[rows]).square().mean(1)

    least = variance = target[tested].var()
    for _ in range(_FIT_CHECKS):
        for rows in trained[torch.randint(len(trained), (_FIT_STEPS // _FIT_CHECKS, _FIT_BATCH), device=least.device)]:
            network.zero_grad()
            with torch.enable_grad():
                misses(rows).sum().backward()
            group.step()
        least = least.minimum(misses(tested).detach())
    return float((least[0] - least[1]) / variance.clamp(min=0.5))
