"""What is drawn beside a frame: the policy's view of that step, and the steps to come."""

import collections
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributions as td
from PIL import Image

from alf_lite.data import nest
from alf_lite.data.steps import PLAN, AlgStep, TimeStep
from alf_lite.ops import distributions, tensors
from alf_lite.playback import panels
from alf_lite.processes.generators import Generators

_CURVE_LENGTH = 200
_SMALLEST_IMAGE = 4
_SPREAD_SAMPLES = 256


class Moment(NamedTuple):
    """A picture, with copies of the first environment's reward, actions and policy info."""

    picture: np.ndarray
    reward: np.ndarray
    actions: list[tuple[str, np.ndarray]]
    info: list[tuple[str, Any]]
    #: What the policy expects of the steps to come, as ``[steps, lines]``.
    plan: Sequence[tuple[str, np.ndarray]] = ()

    @classmethod
    def of(cls, picture: np.ndarray, time_step: TimeStep | None, policy_step: AlgStep | None) -> "Moment":
        def first(leaf: torch.Tensor) -> torch.Tensor:
            return (leaf[:1] if leaf.ndim else leaf[None]).detach().clone()

        output, info = tensors.map_tensors(first, (policy_step.output, policy_step.info) if policy_step else ((), ()))
        actions = [(path, leaf[0].numpy(force=True)) for path, leaf in nest.flatten_with_paths(output, "action")]
        reward = first(time_step.reward)[0].numpy(force=True) if time_step else np.zeros(())
        planned = dict(nest.flatten_with_paths(nest.get_field(info, PLAN), PLAN))
        rest = [(path or "info", leaf) for path, leaf in nest.flatten_with_paths(info) if path not in planned]
        plan = [(path, np.atleast_1d(leaf[0].numpy(force=True))) for path, leaf in planned.items()]
        return cls(picture, reward, actions, rest, [(path, each.reshape(len(each), -1)) for path, each in plan])


class Overlay:
    def __init__(self, render_prediction: bool, future_steps: int) -> None:
        self._render_prediction, self._future_steps = render_prediction, future_steps
        self._curves: dict[str, collections.deque[float]] = collections.defaultdict(
            lambda: collections.deque(maxlen=_CURVE_LENGTH)
        )

    def end_episode(self) -> None:
        self._curves.clear()

    def draw(self, moment: Moment, future: Sequence[Moment]) -> np.ndarray:
        """The picture, with panels in columns to its right."""
        drawn = (self._prediction(moment) if self._render_prediction else []) + (
            self._future(moment, future) if self._future_steps else []
        )
        height, width, _ = moment.picture.shape
        rows = max(2, height // panels.HEIGHT)
        canvas = Image.new(
            "RGB", (width + panels.WIDTH * -(-len(drawn) // rows), max(height, rows * panels.HEIGHT)), panels.BACKGROUND
        )
        canvas.paste(Image.fromarray(moment.picture))
        for index, panel in enumerate(drawn):
            canvas.paste(panel, (width + index // rows * panels.WIDTH, index % rows * panels.HEIGHT))
        return np.asarray(canvas)

    def _prediction(self, moment: Moment) -> list[Image.Image]:
        policies = [(path, leaf) for path, leaf in moment.info if isinstance(leaf, td.Distribution)]
        shapes = [(each.batch_shape + each.event_shape)[1:] for _, each in policies]
        if shapes == [action.shape for _, action in moment.actions]:
            drawn = [
                _distribution(path, each, action)
                for (path, each), (_, action) in zip(policies, moment.actions, strict=True)
            ]
        else:
            drawn = [_distribution(path, each, None) for path, each in policies] + [
                self._value(path, action) for path, action in moment.actions
            ]
        return drawn + [
            self._value(path, leaf[0].numpy(force=True)) for path, leaf in moment.info if isinstance(leaf, torch.Tensor)
        ]

    def _value(self, name: str, value: np.ndarray) -> Image.Image:
        if value.size == 1:
            self._curves[name].append(float(value.item()))
            return panels.curves(f"{name} {value.item():.4g}", np.array(self._curves[name])[:, None], _CURVE_LENGTH)
        if value.ndim in (2, 3) and sorted(value.shape)[-2] >= _SMALLEST_IMAGE:
            return panels.image(name, value)
        return panels.bars(name, value.flatten().astype(float))

    def _future(self, moment: Moment, future: Sequence[Moment]) -> list[Image.Image]:
        # A moment's reward is what the action before it earned.
        rewards = np.array([each.reward.flatten() for each in future]).reshape(len(future), moment.reward.size)
        acted = itertools.islice([moment, *future], len(future))
        size = sum(action.size for _, action in moment.actions)
        actions = np.array([[value for _, action in each.actions for value in action.flat] for each in acted]).reshape(
            len(future), size
        )
        return [
            panels.curves("coming rewards", rewards, self._future_steps),
            panels.curves("coming actions", actions, self._future_steps),
            *(panels.curves(name, lines, self._future_steps) for name, lines in moment.plan),
        ]


def _distribution(name: str, distribution: td.Distribution, action: np.ndarray | None) -> Image.Image:
    """Bars for one categorical; otherwise each dimension's mode and middle 68%. The action is marked."""
    if isinstance(distribution, td.Categorical) and len(distribution.batch_shape) == 1:
        chosen = None if action is None else int(action) - getattr(distribution, "lowest", 0)
        return panels.bars(
            name if action is None else f"{name}, chose {int(action)}", distribution.probs[0].numpy(force=True), chosen
        )
    # Drawing must not change what the policy samples next.
    with Generators():
        torch.manual_seed(0)
        samples, mode = distribution.sample((_SPREAD_SAMPLES,)), distributions.mode(distribution)
    low, high = np.quantile(samples.flatten(1).float().numpy(force=True), [0.16, 0.84], axis=0)
    return panels.spreads(
        name, low, high, (mode.numpy(force=True) if action is None else action).flatten().astype(float)
    )
