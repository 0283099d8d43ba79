"""``VitalSigns``: how learning is going, measured around the updates of iterations that are logged.

It runs outside any compiled function, on a few recent steps and with random numbers of its own, so it changes nothing.
"""

import contextlib
import logging
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from alf_lite import context, nest
from alf_lite.algorithm import Algorithm
from alf_lite.config.parameters import is_built_in
from alf_lite.config.trainer_config import progress_of
from alf_lite.data_structures import Experience, Probe
from alf_lite.nest import Nest
from alf_lite.networks.modes import evaluating
from alf_lite.ops import devices, distributions, tensors
from alf_lite.ops.returns import discounted_sums, total_reward
from alf_lite.schedules import value_of
from alf_lite.sources.base import BatchSource, Unroll
from alf_lite.specs import BoundedTensorSpec, has_bounds
from alf_lite.system.seeds import ForkedGenerators
from alf_lite.training.task_watch import TaskWatch
from alf_lite.transformers.base import presence

# The steps that are probed, and the stretch that they are drawn from. Large observations get fewer.
_PROBED, _LENGTH, _WIDTH = 192, 512, 8
_MOST_NUMBERS = 2**21
_ACTIVATIONS = {"relu", "leaky_relu", "tanh", "elu", "selu", "silu", "gelu", "mish"}
# A unit is dormant if its outputs span less than this share of its layer's mean size.
_DORMANT = 0.05
_AT_A_BOUND, _FEWEST_WEIGHTS = 0.99, 32

# A measurement takes some milliseconds. So after the first few, it waits for this many seconds of the quickest
# training: what a step, an update, and a weight in an update's sample take at least. A clock would not repeat itself.
_ALWAYS_MEASURED, _SECONDS_BETWEEN = 8, 0.6
_A_STEP, _AN_UPDATE, _A_WEIGHT = 5e-6, 2e-4, 6e-11

_Signs = Iterator[tuple[str, Any]]
_log = logging.getLogger(__name__)


class VitalSigns:
    """docs/diagnosing.md defines each sign."""

    def __init__(self, algorithm: Algorithm, source: BatchSource) -> None:
        self._algorithm, self._source, self._task = algorithm, source, TaskWatch(algorithm, source)
        self._signs: dict[str, float] = {}
        self._first_weights: dict[Tensor, Tensor] | None = None
        self._steps: Experience | None = None
        self._failed, self._probing = set[str](), f"{algorithm.name}.probe_step"
        self._measurements, self._measured_at = 0, (-1, 0)
        #: Since the last measurement: the time steps that have been trained on, and in how many updates.
        self.samples = self.updates = 0
        specs = nest.flatten(algorithm.action_spec)
        self._ranges = [_range_of(spec, algorithm.device) if spec.is_continuous else None for spec in specs]
        self._action_sizes = {spec.numel for spec in specs if spec.is_continuous}
        observed = sum(spec.numel for spec in nest.flatten(algorithm.observation_spec))
        self._most_steps = max(_MOST_NUMBERS // max(observed, 1), 16)

    def latest(self) -> dict[str, float]:
        """What the latest iteration has measured. A run's end has the last signs, whenever they were measured."""
        run = context.current()
        if self._measured_at[0] == run.iteration - 1:
            return self._signs
        return {name: value for name, value in self._signs.items() if run.progress >= 1 and name.startswith("vitals/")}

    def before_updates(self, unroll: Unroll, trained: Experience) -> bool:
        """``trained`` is the unroll after any preprocessing. Returns whether ``after_updates`` must follow."""
        if not (run := context.current()).watches_vitals:
            return False
        if self._first_weights is None:
            self._first_weights = {
                each: each.detach().clone() for each in self._algorithm.parameters() if each.requires_grad
            }
        self._task.add(unroll)
        if not run.will_report or run.warming_up or not (self._is_affordable(run) or self._task.is_due()):
            return False
        speed = (run.env_steps - self._measured_at[1]) / max(self._estimated_seconds(run), _A_STEP)
        self._measurements, self._measured_at = self._measurements + 1, (run.iteration, run.env_steps)
        self.samples = self.updates = 0
        self._steps, self._signs, self._before = None, {}, Probe()
        self._measure("vitals", self._probing, self._probe_before(unroll, trained))
        if self._task.is_due():
            self._look_at_the_task(speed)
        return True

    def after_updates(self) -> None:
        if self._steps is not None and self._before.policy is not None:
            self._measure("vitals", self._probing, self._probe_after(self._steps))
        self._signs |= {f"vitals/{name}": value for name, value in self._optimizers_signs()}
        self._steps, self._before = None, Probe()

    def _look_at_the_task(self, speed: float) -> None:
        self._measure("task", "the look at the task", self._task.look(self._signs.get("vitals/gamma"), speed))

    def _is_affordable(self, run: context.Run) -> bool:
        is_last = progress_of(run.config, run.iteration + 1, run.env_steps, run.seconds) >= 1
        return is_last or self._measurements < _ALWAYS_MEASURED or self._estimated_seconds(run) >= _SECONDS_BETWEEN

    def _estimated_seconds(self, run: context.Run) -> float:
        """Since the last measurement."""
        weights, steps = sum(each.numel() for each in self._first_weights or ()), run.env_steps - self._measured_at[1]
        return _A_STEP * steps + _AN_UPDATE * self.updates + _A_WEIGHT * weights * self.samples

    def _measure(self, folder: str, part: str, signs: _Signs) -> None:
        """Watching must never end a run, as when a user's ``predict_step`` takes only its environment's batch."""
        if part in self._failed:
            return
        try:
            # A user's module may learn from what it sees in training mode. Switching modes takes a while.
            is_ours = is_built_in(self._algorithm.modules())
            modes = contextlib.nullcontext() if is_ours else evaluating(self._algorithm)
            with torch.no_grad(), np.errstate(all="ignore"), ForkedGenerators(), modes:
                self._signs |= {f"{folder}/{name}": _number(value) for name, value in signs if value is not None}
        except Exception as error:
            self._failed.add(part)
            _log.warning("%s failed, so some vital signs are not logged: %r", part, error)

    def _probe_before(self, unroll: Unroll, trained: Experience) -> _Signs:
        if (stretch := self._stretch(unroll, trained)) is None:
            return
        fields = stretch.is_last(), presence(stretch), total_reward(stretch.reward), stretch.discount
        is_last, is_present, reward, discount = devices.moved(fields, devices.HOST)
        # Early steps have the most real rewards after them. A return takes its rest from the value at an edge.
        early = np.flatnonzero((is_present & ~is_last)[: (len(reward) + 1) // 2].numpy())
        chosen = np.random.default_rng(0).permutation(early)[: min(_PROBED, self._most_steps)]
        if not (count := len(chosen)):
            return
        is_last[-1] = True
        edges = np.flatnonzero((is_last & is_present & (discount != 0)).numpy())
        places = torch.from_numpy(np.concatenate([chosen, edges])).to(self._algorithm.device)
        steps = tensors.map_tensors(lambda leaf: leaf.flatten(0, 1).index_select(0, places), stretch)
        with _DormantUnits(len(places), self._action_sizes) as units:
            probe = self._algorithm.probe_step(steps)
        self._steps, policy = tensors.map_tensors(lambda leaf: leaf[:count], (steps, probe.policy or ()))
        self._before = probe._replace(policy=None if probe.policy is None else policy)
        yield "dormant_units", units.share()
        yield from ((name, getattr(probe, name)) for name in ("gamma", "temperature", "exploration"))
        yield from self._actions_signs(self._steps.action, self._before)
        is_scalar = isinstance(probe.value, Tensor) and probe.value.numel() == len(places)
        if is_scalar and (gamma := _number(probe.gamma)) is not None and len(reward) > 1:
            value, ahead = probe.value.float().cpu().flatten(), torch.zeros(reward.shape)
            ahead.view(-1)[edges] = value[count:]
            decay = gamma * discount[1:] * ~is_last[:-1]
            realized = discounted_sums(reward[1:] * ~is_last[:-1] + decay * ahead[1:], decay).flatten()[chosen].numpy()
            predicted = value[:count].numpy()
            yield from (("predicted_return", predicted.mean()), ("realized_return", realized.mean()))
            yield "largest_reward", reward.abs().max()
            if realized.var() > 1e-10 * np.square(realized).mean():
                yield "explained_variance", 1 - (realized - predicted).var() / realized.var()

    def _stretch(self, unroll: Unroll, trained: Experience) -> Experience | None:
        """Consecutive ``[T, B]`` steps as the algorithm sees them."""
        if store := self._source.watched_store():
            length = min(_LENGTH, self._most_steps)
            width = min(_WIDTH, self._most_steps // length)
            return store.transformed(store.buffer.newest(length, width)) if store.buffer.is_ready else None
        steps = unroll.experience._replace(valid=(), batch_info=())
        if trained.reward.shape[:2] == steps.reward.shape[:2]:
            steps = steps._replace(reward=trained.reward)
        width = max(_LENGTH * _WIDTH // len(steps.reward), 1)
        return tensors.map_tensors(lambda leaf: leaf[-_LENGTH:, :width], steps)

    def _actions_signs(self, actions: Nest, probe: Probe) -> _Signs:
        ranges = [(each, *own) for each, own in zip(nest.flatten(actions), self._ranges, strict=True) if own]
        shares = [((each - center).abs() >= _AT_A_BOUND * limit).flatten() for each, center, _, limit in ranges]
        yield "actions_at_bounds", torch.cat(shares).float().mean() if shares else None
        if probe.policy is None:
            return
        yield "entropy", distributions.entropy(probe.policy, 1).mean()
        deviations, departures = [], []
        for part, own in zip(nest.flatten(probe.policy), self._ranges, strict=True):
            if own is None:
                departures.append(1 - part.log_prob(distributions.mode(part)).exp().mean())
                continue
            (center, radius, limit), draws = own, part.sample((2,))
            is_normal = isinstance(part, distributions.DiagonalNormal | torch.distributions.Normal)
            deviations.append(part.scale.mean() if is_normal else _deviation(draws))
            departures.append(_deviation((draws - center).clamp(-limit, limit) / radius))
        yield "policy_std", sum(deviations) / len(deviations) if deviations else None
        yield "exploration", max(departures) if probe.exploration is None else None

    def _probe_after(self, steps: Experience) -> _Signs:
        old, new = self._before.policy, self._algorithm.probe_step(steps).policy
        try:
            yield "kl", distributions.kl_divergence(old, new, 1).mean()
        except NotImplementedError:  # This estimate is Schulman's k3.
            log_ratio = _log_ratio(old, new, distributions.sample(old))
            yield "kl", (log_ratio.expm1() - log_ratio).mean()
        if (clip_range := _number(self._before.clip_range)) is not None:
            yield "clip_fraction", (_log_ratio(old, new, steps.action).expm1().abs() > clip_range).float().mean()

    @torch.no_grad()
    def _optimizers_signs(self) -> _Signs:
        groups = [group for group in self._algorithm._ownership.groups if group.optimizer]
        if rates := [rate for group in groups if (rate := group.learning_rate()) is not None]:
            yield "learning_rate", max(rates)
        if norms := [norm for group in groups if (norm := group.gradient_norm()) is not None]:
            yield "gradient_norm", math.hypot(*norms)
        first = self._first_weights or {}
        changes = (_change([each for each in group.parameters if each in first], first) for group in groups)
        if known := [each for each in changes if each is not None]:
            yield "weight_change", max(known)


def _change(weights: list[Any], first: dict[Tensor, Tensor]) -> float | None:
    """As a share of their first size. A few numbers, such as a temperature, are no network's."""
    weights = [each for each in weights if first[each].shape == each.shape]
    if sum(each.numel() for each in weights) < _FEWEST_WEIGHTS:
        return None
    old, new = (torch.cat([each.flatten() for each in own]) for own in (map(first.__getitem__, weights), weights))
    return float((new - old).norm()) / size if (size := float(old.norm())) else None


class _DormantUnits(TorchFunctionMode):
    """Sees the outputs of activation functions, in any network. A hook would stop the model from being compiled."""

    def __init__(self, batch_size: int, action_sizes: set[int]) -> None:
        super().__init__()
        self._batch_size, self._action_sizes, self._flags = batch_size, action_sizes, list[Tensor]()

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        result = function(*arguments, **keywords or {})
        if getattr(function, "__name__", "").rstrip("_") in _ACTIVATIONS and self._batch_size in result.shape[:-1]:
            # A channel of a convolution is one unit, and the tanh that bounds an action is none.
            axes = (0, 2, 3) if result.ndim == 4 else result.shape.index(self._batch_size)
            if result.ndim == 4 or result.shape[-1] not in self._action_sizes:
                span = result.amax(axes) - result.amin(axes)
                self._flags.append((span <= _DORMANT * result.abs().mean()).flatten())
        return result

    def share(self) -> Tensor | None:
        return torch.cat(self._flags).float().mean() if self._flags else None


def _range_of(spec: Any, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    """An action's middle, its unit, and how far it may lie from the middle. Without bounds: 0, 1 and infinity."""
    low, high = (
        spec.bounds(torch.float32) if isinstance(spec, BoundedTensorSpec) else torch.tensor([-math.inf, math.inf])
    )
    is_bounded, radius = has_bounds(low, high) & (high > low), (high - low) / 2
    center, unit, limit = (
        (low + radius).where(is_bounded, 0),
        radius.where(is_bounded, 1),
        radius.where(is_bounded, math.inf),
    )
    return center.to(device), unit.to(device), limit.to(device)


def _deviation(two_draws: Tensor) -> Tensor:
    return ((two_draws[0] - two_draws[1]).square().mean() / 2).sqrt()


def _log_ratio(old: Nest, new: Nest, actions: Nest) -> Tensor:
    return distributions.log_prob(new, actions, 1) - distributions.log_prob(old, actions, 1)


def _number(value: Any) -> Any:
    """Of a number, a tensor or a schedule."""
    return None if value is None else float(value_of(value))
