"""``Callback``: the moments of a run at which your code can take part."""

from pathlib import Path
from typing import Any, Protocol

from alf_lite.algorithm import Algorithm
from alf_lite.config.trainer_config import TrainerConfig
from alf_lite.environments.access import TrainingEnvironments
from alf_lite.errors import UserError, did_you_mean
from alf_lite.metrics import Episode


class Trainer(Protocol):
    """What a hook may use of the ``RLTrainer``, whose reference explains each."""

    algorithm: Algorithm
    config: TrainerConfig
    env: TrainingEnvironments
    eval_env: TrainingEnvironments | None
    settings: dict[str, Any]
    is_main: bool

    def stop(self) -> None: ...
    def save(self) -> None: ...
    def metrics(self) -> dict[str, Any]: ...
    def evaluate(self) -> dict[str, Any]: ...


class Callback:
    """Override any of the hooks, and list an instance in ``TrainerConfig.callbacks``.

    They run between iterations, so a hook may use ``trainer.algorithm``, ``trainer.env`` and ``trainer.stop()``
    freely. An exception ends the run, after a checkpoint has been saved. With several learners, each runs the
    hooks, and ``trainer.is_main`` says which one evaluates and writes.
    """

    def on_start(self, trainer: Trainer) -> None:
        """Before the first iteration, once the run has resumed and its collectors are up."""

    def on_episode(self, trainer: Trainer, episode: Episode) -> None:
        """For each training episode that ended in the last iteration."""

    def on_metrics(self, trainer: Trainer, metrics: dict[str, Any]) -> None:
        """For each line of ``metrics.jsonl``: every ``summary_interval``, at each evaluation, and at the end."""

    def on_iteration(self, trainer: Trainer) -> None:
        """After each iteration, its episodes and its metrics."""

    def on_checkpoint(self, trainer: Trainer, path: Path) -> None:
        """Once the checkpoint folder at ``path`` is whole."""

    def on_end(self, trainer: Trainer) -> None:
        """When training ends, for whatever reason, and before the environments are closed."""


def checked(given: Any) -> list[Callback]:
    """``TrainerConfig.callbacks`` as a list. A misspelt hook is refused, because it would never run."""
    callbacks = list(given) if isinstance(given, list | tuple) else [] if given is None else [given]
    hooks = [name for name in vars(Callback) if name.startswith("on_")]
    for each in callbacks:
        if not isinstance(each, Callback):
            how = f" Write {each.__name__}(), with the parentheses." if isinstance(each, type) else ""
            raise UserError(f"TrainerConfig.callbacks takes instances of alf_lite.Callback, not {each!r}.{how}")
        for name in dir(type(each)):
            if name.startswith("on_") and name not in hooks and callable(getattr(type(each), name)):
                hint = did_you_mean(name, hooks) or f" The hooks are {', '.join(hooks)}."
                raise UserError(f"{type(each).__name__}.{name} is not a hook, and would never be called.{hint}")
    return callbacks


def numbers_in(metrics: dict[str, Any]) -> dict[str, float]:
    """One number for each name: a vector's are ``name/0`` and so on, and ``None`` is left out."""
    found: dict[str, float] = {}
    for name, value in metrics.items():
        if isinstance(value, list):
            found |= numbers_in({f"{name}/{index}": part for index, part in enumerate(value)})
        elif value is not None:
            found[name] = value
    return found
