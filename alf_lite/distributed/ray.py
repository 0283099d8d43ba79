"""Workers as Ray actors, and the choice between those and local processes."""

import atexit
import contextlib
import logging
import os
from types import ModuleType

from alf_lite.errors import UserError, WorkerLostError, import_extra
from alf_lite.system.worker import EXIT_SECONDS, Answer, ProcessWorker, Worker, WorkerEnd

# For each of an actor's options: its name among a cluster's resources, its unit, and our setting.
_RESOURCES = {
    "num_cpus": ("CPU", "cores", "ray_cpus"),
    "memory": ("memory", "bytes", "ray_memory"),
    "num_gpus": ("GPU", "GPUs", "ray_gpus"),
}


def connect(address: str | None) -> ModuleType:
    """Ray, joined to the cluster at ``address`` or to a new local one that ends with this process.

    A connection that the program has already made is kept.
    """
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    ray = import_extra("ray", "ray")
    if not ray.is_initialized():
        options = {} if address else {"include_dashboard": False}
        try:
            ray.init(address or "local", logging_level=logging.ERROR, **options)
        except (ConnectionError, ValueError) as error:
            raise UserError(f"cannot use the Ray cluster at {address or 'this machine'}: {error}") from None
        atexit.register(ray.shutdown)
    return ray


class Placement:
    """Where ``count`` workers run. An address implies Ray."""

    def __init__(
        self, count: int, on_ray: bool, ray_address: str | None, cpus: float, memory: float = 0, gpus: float = 0
    ) -> None:
        self._count, self.on_ray, self._address = count, on_ray or bool(ray_address), ray_address
        self._reserved = {"num_cpus": cpus, "memory": int(memory), "num_gpus": gpus}
        if (memory or gpus) and not self.on_ray:
            raise UserError("only Ray actors can reserve memory and GPUs. Add --conf ray, or set on_ray.")
        if gpus > 1 and gpus % 1:
            raise UserError(f"Ray reserves a part of one GPU, or whole ones; not {gpus:g}.")

    def start(self, name: str) -> Worker:
        if not self.on_ray:
            return ProcessWorker(name)
        ray = connect(self._address)
        # A cluster at an address may still grow; a local one would leave the actor waiting for ever.
        for option, (kind, unit, setting) in () if self._address else _RESOURCES.items():
            if self._count * (each := self._reserved[option]) > (total := ray.cluster_resources().get(kind, 0)):
                raise UserError(f"{self._count} actors of {each:g} {unit} do not fit in {total:g}. Lower {setting}.")
        return RayWorker(name, ray, {option: each for option, each in self._reserved.items() if each})


class RayWorker(Worker):
    def __init__(self, name: str, ray: ModuleType, reserved: dict[str, float]) -> None:
        super().__init__(name)
        self._ray = ray
        options = {"num_cpus": 0, **reserved, "scheduling_strategy": "SPREAD"}
        self._actor = ray.remote(WorkerEnd).options(**options).remote()

    def _send(self, method: str, packed: bytes) -> None:
        self._pending = self._actor.answer.remote(method, packed)

    def close(self) -> None:
        with contextlib.suppress(self._ray.exceptions.RayError):
            self._ray.get(self._actor.close.remote(), timeout=EXIT_SECONDS)
        self._ray.kill(self._actor)

    def _answer(self) -> Answer:
        try:
            return self._ray.get(self._pending)
        except self._ray.exceptions.RayError as error:
            raise WorkerLostError(f"{self.name} was lost: {' '.join(str(error).split())}") from None
