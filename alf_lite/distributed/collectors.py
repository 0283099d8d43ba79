"""``Collectors``: how many processes collect for a learner, where, and how far ahead of it."""

import dataclasses
import functools
import re
from collections.abc import Callable
from typing import Annotated, Any

from alf_lite.checks.errors import UserError
from alf_lite.checks.ranges import Count, Kind, NonNegative, Range, Size
from alf_lite.distributed import messages
from alf_lite.distributed.collector_process import CollectorProcess, config_for_a_collector
from alf_lite.distributed.fleet import Fleet
from alf_lite.distributed.ray_workers import Placement
from alf_lite.runtime.model_version import model_version_of
from alf_lite.settings.conf import in_force
from alf_lite.settings.declaring import configurable
from alf_lite.settings.portable_call import PortableCall
from alf_lite.settings.trainer_config import TrainerConfig

_MOST_PROCESSES = 512
_MOST_ACTORS = 10_000
_ADDRESS = Kind(
    "'HOST:PORT', such as '127.0.0.1:50061'",
    lambda text: (found := re.fullmatch(r".+:([0-9]{1,5})", str(text))) and int(found[1]) < 2**16,
)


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
        ray_memory, ray_gpus: the bytes of memory, and the GPUs, that each actor reserves.
        device: where their policies act.
        num_shards: the buffers of replay that all collectors fill. By default each has one of its own.
        listen: the ``host:port`` at which further collectors may join, with the command ``collect``.
    """

    count: Count = 2
    synchronous: bool = True
    unrolls_per_batch: Size = 1
    queue_size: Size = 1
    max_policy_lag: Count | None = None
    max_unrolls: Size | None = None
    on_ray: bool = False
    ray_address: str | None = None
    ray_cpus: NonNegative = 0.0
    ray_memory: NonNegative = 0.0
    ray_gpus: NonNegative = 0.0
    device: str = "cpu"
    num_shards: Annotated[int, Range(1, _MOST_ACTORS)] | None = None
    listen: Annotated[str, _ADDRESS] | None = None

    def __post_init__(self) -> None:
        reserved = self.ray_cpus, self.ray_memory, self.ray_gpus
        self.placement = Placement(self.count, self.on_ray, self.ray_address, *reserved)
        if self.count > (_MOST_ACTORS if self.placement.on_ray else _MOST_PROCESSES):
            raise UserError(f"the limits are {_MOST_PROCESSES} local collectors, and {_MOST_ACTORS} on Ray.")
        if not (self.count or self.listen):
            raise UserError("Collectors.count must be at least 1, unless collectors can join at Collectors.listen.")

    def prepare(self, config: TrainerConfig, make_environment: Callable[..., Any]) -> Callable[[Any], Fleet]:
        """A function that starts the collectors for an algorithm, with the gin bindings of this moment."""
        if self.listen and (config.data_parallel or in_force().get("create_environment.addresses")):
            raise UserError("collectors cannot join a run that has several learners, or environments behind servers.")
        own = config_for_a_collector(config, self.device, model_version_of(config))
        builder = PortableCall(functools.partial(CollectorProcess, own, make_environment))
        return functools.partial(Fleet, self, builder, remote=messages.remote_options() if self.listen else None)
