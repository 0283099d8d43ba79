"""``Collectors``: how many processes collect for a learner, where, and how far ahead of it."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

from alf_lite.checks.errors import UserError
from alf_lite.checks.ranges import Count, NonNegative, Size
from alf_lite.distributed.collector_process import CollectorProcess
from alf_lite.distributed.fleet import Fleet
from alf_lite.distributed.ray_workers import Placement
from alf_lite.runtime.model_version import model_version_of
from alf_lite.settings.declaring import configurable
from alf_lite.settings.parcel import Parcel
from alf_lite.settings.trainer_config import TrainerConfig, changed

_MOST_PROCESSES = 512
_MOST_ACTORS = 10_000


@configurable
@dataclasses.dataclass
class Collectors:
    """The value of ``TrainerConfig.collectors``. Each collector has a whole batch of environments.

    Args:
        count: collectors for each learner.
        synchronous: every collector takes one unroll with the newest weights, and the learner trains on
            them all. Otherwise they collect without pause, and the arguments below apply.
        unrolls_per_batch: how many unrolls an iteration waits for.
        queue_size: finished unrolls that may wait for the learner, beyond one at each collector.
        max_policy_lag: drop an unroll whose weights are more than this many iterations old.
        max_unrolls: a collector stops after this many, and the run ends when all have stopped.
        on_ray, ray_address, ray_cpus: run them as Ray actors that reserve so many cores each, on the
            cluster at that address or else on a new local one.
    """

    count: Size = 2
    synchronous: bool = True
    unrolls_per_batch: Size = 1
    queue_size: Size = 1
    max_policy_lag: Count | None = None
    max_unrolls: Size | None = None
    on_ray: bool = False
    ray_address: str | None = None
    ray_cpus: NonNegative = 0.0

    def __post_init__(self) -> None:
        self.placement = Placement(self.count, self.on_ray, self.ray_address, self.ray_cpus)
        if self.count > (_MOST_ACTORS if self.placement.on_ray else _MOST_PROCESSES):
            raise UserError(f"the limits are {_MOST_PROCESSES} local collectors, and {_MOST_ACTORS} on Ray.")

    def prepare(self, config: TrainerConfig, make_environment: Callable[..., Any]) -> Callable[[Any], Fleet]:
        """A function that starts the collectors for an algorithm, with the gin bindings of this moment."""
        if config.complete_episodes:
            raise UserError("TrainerConfig.complete_episodes works only without collectors.")
        own = changed(config, collectors=None, data_parallel=False, device="cpu", replay_device=None, callbacks=())
        own.model_version = model_version_of(config)  # A collector may not see the run's folder.
        return functools.partial(Fleet, self, Parcel(functools.partial(CollectorProcess, own, make_environment)))
