"""Loggers for Weights & Biases and MLflow. A run that resumes goes on under the same id there."""

import dataclasses
import hashlib
import re
import secrets
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from alf_lite.callbacks.callback import Callback, numbers_in
from alf_lite.checks.errors import import_extra
from alf_lite.settings.declaring import configurable
from alf_lite.storage.run_folder import write_atomically


@configurable
@dataclasses.dataclass
class WandbLogger(Callback):
    """Sends the settings and each line of metrics to Weights & Biases. It needs the ``wandb`` extra.

    Args:
        project: the project's name.
        name: the run's name; by default its folder's.
        options: further arguments of ``wandb.init``, such as ``entity``, ``tags`` or ``mode='offline'``.
    """

    project: str = "alf_lite"
    name: str | None = None
    options: dict[str, Any] = dataclasses.field(default_factory=dict)

    def on_start(self, trainer: Any) -> None:
        wandb, root_dir = import_extra("wandb", "wandb"), trainer.config.root_dir
        self._run: Any = None
        if trainer.is_main:
            own = {"id": _kept_id(root_dir, "wandb", lambda: secrets.token_hex(4)), "resume": "allow", "dir": root_dir}
            # "create_new" leaves alone any run that the program itself has open.
            own |= {"project": self.project, "name": self.name or _name_of(root_dir), "reinit": "create_new"}
            self._run = wandb.init(**own | self.options)
            self._run.config.update(trainer.settings, allow_val_change=True)
            # Its own step may only rise, but ours goes back when a run resumes after a crash.
            self._run.define_metric("*", step_metric=_axis(trainer))

    def on_metrics(self, trainer: Any, metrics: dict[str, Any]) -> None:
        if self._run:
            self._run.log(numbers_in(metrics))

    def on_end(self, trainer: Any) -> None:
        if self._run:
            self._run.finish(exit_code=int(sys.exception() is not None))


@configurable
@dataclasses.dataclass
class MlflowLogger(Callback):
    """Sends the settings and each line of metrics to MLflow. It needs the ``mlflow`` extra.

    Args:
        experiment: the experiment's name. It is made if it does not exist.
        name: the run's name; by default its folder's.
        tracking_uri: a server or a database, such as ``sqlite:///mlflow.db``; by default MLflow's own choice.
    """

    experiment: str = "alf_lite"
    name: str | None = None
    tracking_uri: str | None = None

    def on_start(self, trainer: Any) -> None:
        self._mlflow, root_dir = import_extra("mlflow", "mlflow"), trainer.config.root_dir
        self._client: Any = None
        if trainer.is_main:
            client = self._mlflow.MlflowClient(self.tracking_uri)
            experiment = client.get_experiment_by_name(self.experiment)
            experiment_id = experiment.experiment_id if experiment else client.create_experiment(self.experiment)

            def create() -> str:
                return client.create_run(experiment_id, run_name=self.name or _name_of(root_dir)).info.run_id

            # An id means something only in its own store and experiment.
            self._id = _kept_id(root_dir, "mlflow", create, place=f"{client.tracking_uri} {experiment_id}")
            client.update_run(self._id, "RUNNING")
            # A parameter cannot change, so one that a resumed run has changed becomes a tag.
            known, entities = client.get_run(self._id).data.params, self._mlflow.entities
            settings = {_mlflow_name(name): str(value) for name, value in trainer.settings.items()}
            new = [entities.Param(name, value) for name, value in settings.items() if name not in known]
            tags = [entities.RunTag(name, value) for name, value in settings.items() if known.get(name, value) != value]
            client.log_batch(self._id, params=new, tags=tags)
            self._client = client

    def on_metrics(self, trainer: Any, metrics: dict[str, Any]) -> None:
        if self._client:
            when, step, metric = int(1000 * time.time()), metrics[_axis(trainer)], self._mlflow.entities.Metric
            numbers = numbers_in(metrics).items()
            self._client.log_batch(self._id, [metric(_mlflow_name(name), value, when, step) for name, value in numbers])

    def on_end(self, trainer: Any) -> None:
        if self._client:
            error = sys.exception()
            status = "FINISHED" if error is None else "KILLED" if isinstance(error, KeyboardInterrupt) else "FAILED"
            self._client.set_terminated(self._id, status)


def _kept_id(root_dir: str | None, tracker: str, create: Callable[[], str], place: str = "") -> str:
    """The id that the run folder keeps for that tracker and place, or else a new one."""
    if not root_dir:
        return create()
    path, digest = Path(root_dir, f"{tracker}_run.txt"), hashlib.sha256(place.encode()).hexdigest()[:16]
    kept, _, kept_digest = (path.read_text().strip() if path.exists() else "").partition(" ")
    if kept_digest != digest:  # The place itself is not written, since an address may hold a password.
        kept = create()
        write_atomically(path, f"{kept} {digest}\n")
    return kept


def _name_of(root_dir: str | None) -> str | None:
    return Path(root_dir).resolve().name if root_dir else None


def _axis(trainer: Any) -> str:
    return "iteration" if trainer.config.dataset else "env_steps"


def _mlflow_name(name: str) -> str:
    """MLflow refuses brackets and the like: ``extra/alpha[0]`` becomes ``extra/alpha_0_``."""
    return re.sub(r"[^\w./ -]", "_", name)
