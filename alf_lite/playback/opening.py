"""Build the environment and algorithm of a saved run from its conf."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from alf_lite.algorithms import Algorithm
from alf_lite.algorithms.building import build_algorithm
from alf_lite.environments.create import create_environment
from alf_lite.playback.recorder import has_display
from alf_lite.processes.seeds import derive_seeds, seed_generators
from alf_lite.settings.conf import Conf
from alf_lite.settings.trainer_config import TrainerConfig


@contextlib.contextmanager
def opened_run(
    root_dir: Path, conf: Conf, seed: int | None = None, renders: bool = False
) -> Iterator[tuple[Any, Algorithm]]:
    """One environment and the algorithm, whose checkpoint is not loaded yet. ``seed`` defaults to the run's."""
    if not has_display():
        os.environ.setdefault("MUJOCO_GL", "egl")
    with conf.applied():
        config = TrainerConfig(root_dir=str(root_dir))
        # These streams are apart from all that training drew from.
        env_seed, own_seed = derive_seeds(config.random_seed if seed is None else seed, 2, 0, 1)
        rendering: dict[str, Any] = {"render_mode": "rgb_array"} if renders else {}
        with contextlib.closing(create_environment(seed=env_seed, batch_size=1, **rendering)) as env:
            seed_generators(own_seed)
            yield env, build_algorithm(config, env)
