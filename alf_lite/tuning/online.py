"""``OnlineTuneEnv``: steering another trainer's hyperparameters, as a task to learn."""

import dataclasses
import itertools
import math
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import gin
import gymnasium as gym
import numpy as np

from alf_lite.config.arguments import Positive, Size, configurable
from alf_lite.config.checking import takes_schedule
from alf_lite.config.conf import Conf
from alf_lite.config.trainer_config import SEED, TrainerConfig
from alf_lite.config.values import Held
from alf_lite.errors import UserError
from alf_lite.metrics import metric_in
from alf_lite.tuning.trial import InnerTrainer


@dataclasses.dataclass
class Control:
    """A value that an action multiplies.

    Args:
        start, low, high: its first value, and its bounds.
        flip: multiply ``1 - value`` instead, as suits a discount.
    """

    start: float
    low: float
    high: float
    flip: bool = False

    def __post_init__(self) -> None:
        if not self.low <= self.start <= self.high or min(map(self._flipped, (self.low, self.high))) <= 0:
            raise UserError(f"{self} must start within its range, which lies above 0 or, if flipped, below 1.")

    def multiplied(self, value: float, factor: float) -> float:
        return min(max(self._flipped(self._flipped(value) * factor), self.low), self.high)

    def position(self, value: float) -> float:
        """From -1 at ``low`` to 1 at ``high``, on the scale on which actions are equal steps."""
        here, low, high = np.log([self._flipped(each) for each in (value, self.low, self.high)])
        return float(2 * (here - low) / ((high - low) or 1) - 1)

    def _flipped(self, value: float) -> float:
        return 1 - value if self.flip else value


@configurable
class OnlineTuneEnv(gym.Env[Any, Any]):
    """An episode is one run of an inner trainer, to its own limit. An action multiplies each control.

    Args:
        conf, conf_params: the inner trainer's conf files or packaged names, and further bindings.
        controls: for each binding that takes a schedule, a ``Control`` or its arguments.
        action_multipliers: what an action may multiply a control by.
        iterations_per_step: inner iterations between actions.
        observation_metrics: for each key of ``metrics.jsonl``, or ``'progress'``, the range that it is
            clipped to. That range is observed as ±1.
        observe_controls: also observe each control's place in its range.
        reward_metric, reward_scale: the reward is that metric's change, so scaled. It is 0 until it has a value.
        output_dir: keep each inner run in a folder under this one; by default nothing is written.
    """

    def __init__(
        self,
        conf: str | Sequence[str] = (),
        conf_params: Sequence[str] = (),
        controls: Mapping[str, Control | Sequence[Any]] | None = None,
        action_multipliers: Sequence[Positive] = (0.5, 1.0, 2.0),
        iterations_per_step: Size = 10,
        observation_metrics: Mapping[str, tuple[float, float]] | None = None,
        observe_controls: bool = True,
        reward_metric: str = "return",
        reward_scale: float = 1.0,
        output_dir: str | None = None,
    ) -> None:
        if not (controls and action_multipliers):
            raise UserError("OnlineTuneEnv needs controls, as {'Adam.lr': (1e-4, 1e-6, 0.1)}, and action_multipliers.")
        self._controls = {key: each if isinstance(each, Control) else Control(*each) for key, each in controls.items()}
        self._conf, self._multipliers = Conf(conf, conf_params), action_multipliers
        for key, control in self._controls.items():
            self._conf.bind(key, control.start, f"OnlineTuneEnv.controls[{key!r}]")
        self._iterations = iterations_per_step
        self._ranges = {"progress": (0, 1)} if observation_metrics is None else observation_metrics
        self._observe_controls, self._output_dir = observe_controls, output_dir
        self._reward_metric, self._reward_scale = reward_metric, reward_scale
        self._trainer: InnerTrainer | None = None
        self.action_space = gym.spaces.MultiDiscrete([len(action_multipliers)] * len(controls))
        self.observation_space = gym.spaces.Box(-1, 1, (len(self._ranges) + observe_controls * len(controls),))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self.close()
        self._values = {key: control.start for key, control in self._controls.items()}
        self._metrics = dict.fromkeys([*self._ranges, self._reward_metric], 0.0)
        return self._observe()

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        for (key, control), choice in zip(self._controls.items(), action, strict=True):
            self._values[key] = control.multiplied(self._values[key], self._multipliers[choice])
        trainer = self._trainer = self._trainer or self._start()
        trainer.train_until(most_iterations=self._iterations)
        before, latest = self._metrics[self._reward_metric], {**trainer.metrics(), "progress": trainer.progress}
        for name in self._metrics:
            if not math.isnan(value := metric_in(latest, name, "OnlineTuneEnv")):
                self._metrics[name] = value
        observation, info = self._observe()
        reward = self._reward_scale * (self._metrics[self._reward_metric] - before)
        return observation, reward, trainer.progress >= 1, False, info

    def close(self) -> None:
        if self._trainer:
            self._trainer.close()
            self._trainer = None

    def _start(self) -> InnerTrainer:
        self._conf.bind(SEED, int(self.np_random.integers(2**31)))
        with self._conf.applied():
            for key in self._controls:
                if not takes_schedule(key):
                    raise UserError(f"{key} cannot be a control: it takes a fixed value, not a schedule.")
                gin.bind_parameter(key, Held(lambda key=key: self._values[key], literal=self._controls[key].start))
            trainer = InnerTrainer(TrainerConfig(self._new_folder()))
            for key in itertools.filterfalse(self._conf.is_used, self._controls):
                trainer.close()
                raise UserError(f"nothing in the inner conf reads the control {key!r}. Check its scope.")
        return trainer

    def _new_folder(self) -> str | None:
        if self._output_dir is None:
            return None
        Path(self._output_dir).mkdir(parents=True, exist_ok=True)
        return tempfile.mkdtemp(prefix=f"{time.strftime('%Y%m%d-%H%M%S')}-", dir=self._output_dir)

    def _observe(self) -> tuple[np.ndarray, dict[str, Any]]:
        metrics = [np.interp(self._metrics[name], ends, (-1, 1)) for name, ends in self._ranges.items()]
        controls = [each.position(self._values[key]) for key, each in self._controls.items() if self._observe_controls]
        return np.array([*metrics, *controls], np.float32).clip(-1, 1), {**self._metrics, **self._values}
