"""``InnerTrainer``: a trainer that shares its process with others, and trains a little at a time."""

import contextlib
from typing import Any

from alf_lite.processes.generators import Generators
from alf_lite.settings.kept_bindings import KeptBindings
from alf_lite.settings.trainer_config import TrainerConfig
from alf_lite.trainers.rl_trainer import RLTrainer


class InnerTrainer:
    """Its random streams and gin bindings are its own, so it neither disturbs nor depends on whatever drives it."""

    def __init__(self, config: TrainerConfig) -> None:
        self._generators, self._resources = Generators(), contextlib.ExitStack()
        with self._generators:
            self._trainer = RLTrainer(config)
            self._resources.enter_context(self._trainer.started())
        self._bindings = KeptBindings(lambda configurable: True)

    @property
    def progress(self) -> float:
        return self._trainer.progress()

    def train_until(self, progress: float = 1.0, most_iterations: float = float("inf")) -> None:
        with self._generators, self._bindings.applied():
            while self.progress < progress and most_iterations > 0:
                self._trainer.train_iter()
                most_iterations -= 1

    def metrics(self) -> dict[str, Any]:
        """With a fresh evaluation, if the conf asks for any."""
        with self._generators, self._bindings.applied():
            return {**self._trainer.evaluate(), **self._trainer.metrics()}

    def save(self) -> None:
        self._trainer.save()

    def close(self) -> None:
        self._resources.close()
