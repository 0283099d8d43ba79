"""Build the algorithm of a saved run from its conf, on its environment or on the specs that it stored."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from alf_lite.algorithms import Algorithm
from alf_lite.algorithms.building import build_algorithm
from alf_lite.checks.arguments import only_warning
from alf_lite.environments.create import make_environment
from alf_lite.environments.window import has_display
from alf_lite.processes.seeds import derive_seeds, seed_generators
from alf_lite.settings import record, values
from alf_lite.settings.conf import Conf, bindings_of
from alf_lite.settings.trainer_config import ENV_NAME, TrainerConfig
from alf_lite.storage.stored_specs import StoredSpecs


@contextlib.contextmanager
def opened_run(
    root_dir: Path | None, conf: Conf, seed: int | None = None, renders: bool = False, device: str | None = None
) -> Iterator[tuple[Any, Algorithm]]:
    """One environment and the algorithm, whose checkpoint is not loaded yet. ``seed`` defaults to the run's."""
    if not has_display():
        os.environ.setdefault("MUJOCO_GL", "egl")
    with _config_for_acting(root_dir, conf, device) as config:
        # These streams are apart from all that training drew from.
        env_seed, own_seed = derive_seeds(config.random_seed if seed is None else seed, 2, 0, 1)
        rendering: dict[str, Any] = {"render_mode": "rgb_array"} if renders else {}
        with contextlib.closing(make_environment(config, seed=env_seed, batch_size=1, **rendering)) as env:
            seed_generators(own_seed)
            yield env, build_algorithm(config, env)


def settings_chosen(conf: Conf) -> dict[str, Any]:
    """What the algorithm makes of each ``'auto'`` on the conf's environment, if it names one."""
    has_auto = any(each.value == "auto" and each.selector != "TrainerConfig" for each in bindings_of(conf))
    if not (has_auto and conf.get(ENV_NAME)):
        return {}
    with opened_run(None, conf, seed=0, device="cpu") as (_, algorithm):
        return record.chosen_by(algorithm)


def names_its_environment(conf: Conf) -> bool:
    """Whether another process can make it: false if only the training script or notebook had it."""
    names = values.names_in([conf.get("TrainerConfig.environment_ctor") or conf.get(ENV_NAME)])
    return all(name and not name.startswith("__main__:") for name in names)


def algorithm_for(root_dir: Path, conf: Conf, specs: StoredSpecs, device: str) -> Algorithm:
    """The same algorithm with no environment, whose module is not even imported."""
    conf = conf.without("create_environment").without("TrainerConfig.environment_ctor")
    with _config_for_acting(root_dir, conf, device) as config:
        return build_algorithm(config, specs)


@contextlib.contextmanager
def _config_for_acting(root_dir: Path | None, conf: Conf, device: str | None) -> Iterator[TrainerConfig]:
    """Without what only training reads, which may be an object that has no importable name."""
    for field in ("callbacks", "collectors", "hindsight", "batch_source"):
        conf = conf.without(f"TrainerConfig.{field}")
    # A run that was trained with a value which is now refused still opens.
    with only_warning(), conf.applied():
        config = TrainerConfig(root_dir=str(root_dir) if root_dir else None)
        config.device, config.data_parallel = device or config.device, False
        yield config
