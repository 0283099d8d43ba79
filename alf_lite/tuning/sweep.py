"""``Sweep``: what a search over hyperparameters tries, and how it judges."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any

from alf_lite.checks.arguments import only_warning
from alf_lite.checks.errors import UserError
from alf_lite.checks.ranges import Count, NonNegative, Positive, Range, Share, Size, one_of
from alf_lite.settings.conf import Conf
from alf_lite.settings.declaring import configurable
from alf_lite.settings.trainer_config import TrainerConfig
from alf_lite.trainers.rl_trainer import RLTrainer
from alf_lite.tuning.space import Setting, Space

_MOST_TRIALS = 100_000


@configurable
@dataclasses.dataclass
class Sweep:
    """The settings of ``alf-lite tune``.

    Args:
        space: for each binding, a list of choices or a range, which is ``('uniform' | 'loguniform' | 'int', low,
            high)``.
        search: ``'random'``; ``'grid'``, over lists only; ``'optuna'``; or a function of your own.
        scheduler: ``'asha'`` stops weak trials early, and ``'pbt'`` is population-based training.
        num_trials, num_seeds: the settings to try (a grid takes all its points), and the runs of each, which are
            averaged.
        metric, mode: a key of ``metrics.jsonl``, and ``'max'`` or ``'min'``. ``eval_return`` needs
            ``TrainerConfig.evaluate``.
        num_reports: the scores that a trial reports, evenly over its run.
        max_seconds: a time limit for this start of the sweep; 0 is none.
        keep_checkpoints: how many each run keeps.
        cpus_per_trial, gpus_per_trial: what a trial reserves. With no GPU reserved, trials are spread evenly over the
            GPUs, unless their ``device`` is the CPU.
        grace_reports, reduction_factor: for ASHA, the report of the first cut, and one in how many trials passes each
            cut.
        start: a narrower space for the first settings.
        quantile: for PBT, the share of the worst that at each report become copies of the best, with their weights and
            optimizer state.
        factors, resample_probability: for PBT, a copy's value is drawn anew with that chance, or else multiplied by one
            of the factors.
    """

    space: Any = None
    search: Annotated[str, one_of("grid", "random", "optuna")] | Callable[..., Setting] = "random"
    scheduler: Annotated[str, one_of("asha", "pbt")] | None = None
    num_trials: Size = 10
    num_seeds: Size = 1
    metric: str = "return"
    mode: Annotated[str, one_of("max", "min")] = "max"
    num_reports: Size = 10
    max_seconds: NonNegative = 0.0
    keep_checkpoints: Count = 2
    cpus_per_trial: NonNegative = 1.0
    gpus_per_trial: NonNegative = 0.0

    grace_reports: Size = 1
    reduction_factor: Annotated[float, Range(1, above=True)] = 3.0

    start: Any = None
    quantile: Annotated[float, Range(0, 0.5, above=True)] = 0.25
    factors: Sequence[Positive] = (0.8, 1.25)
    resample_probability: Share = 0.25

    def __post_init__(self) -> None:
        if self.num_trials * self.num_seeds > _MOST_TRIALS:
            raise UserError(f"a sweep has at most {_MOST_TRIALS:,} runs.")
        if isinstance(self.search, type):
            raise UserError(f"Sweep.search needs a function, or @{self.search.__name__}() with the parentheses.")
        if self.scheduler == "pbt" and self.search not in ("grid", "random"):
            raise UserError(
                "population-based training starts its whole population at once, so Optuna cannot help it, "
                "nor can a suggester."
            )
        if self.grace_reports > self.num_reports:
            raise UserError("Sweep.grace_reports must be at most Sweep.num_reports.")
        self.whole_space = Space(self.space)
        if self.start and not Space(self.start, "Sweep.start").dimensions.keys() <= self.space.keys():
            raise UserError("Sweep.start may name only bindings that Sweep.space has.")
        self.first_space = Space({**self.space, **(self.start or {})})
        self.grid = self.first_space.grid() if self.search == "grid" else []

    @classmethod
    def of(cls, conf: Conf) -> "Sweep":
        """The conf's sweep. Its spaces keep their ``@references`` as written."""
        with conf.applied():
            return cls(space=conf.get("Sweep.space"), start=conf.get("Sweep.start"))

    def trial_conf(self, conf: Conf, setting: Setting) -> Conf:
        trial = conf.without("Sweep")
        trial.bind("TrainerConfig.keep_checkpoints", self.keep_checkpoints)
        for key, value in setting.items():
            trial.bind(key, value, f"Sweep.space[{key!r}]")
        return trial

    def check(self, conf: Conf) -> None:
        """Refuse a space with a binding that does not exist, or that building a trainer never reads."""
        unread = list(self.space)
        for setting in self.whole_space.examples():
            trial = self.trial_conf(conf, setting)
            # A later choice that is out of range fails its own trial, and leaves the others to run.
            with contextlib.nullcontext() if unread else only_warning(of_kinds=False), trial.applied():
                if unread:
                    config = TrainerConfig(None)
                    RLTrainer(config).close()
                    unread = [key for key in unread if not trial.is_used(key)]
                    if self.metric.startswith("eval_") and not config.evaluate:
                        raise UserError(f"Sweep.metric {self.metric!r} needs TrainerConfig.evaluate = True.")
        if unread:
            raise UserError(f"Sweep.space names {unread[0]!r}, which nothing in this conf reads. Check its scope.")


def share_of_gpus(sweep: Sweep, device: str, resources: Mapping[str, float]) -> float:
    """Unless the sweep names a share, the trials that the cores have room for are spread evenly over the GPUs."""
    if sweep.gpus_per_trial:
        return sweep.gpus_per_trial
    if not (resources.get("GPU") and device.startswith(("auto", "cuda"))):
        return 0.0
    at_once = resources.get("CPU", 1) // sweep.cpus_per_trial if sweep.cpus_per_trial else 1
    # Ray counts in ten-thousandths.
    return 10_000 // max(1, math.ceil(at_once / resources["GPU"])) / 10_000
