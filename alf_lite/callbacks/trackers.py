"""Loggers for Weights & Biases and MLflow. A run that resumes goes on under the same id there."""

import atexit
import dataclasses
import hashlib
import json
import logging
import os
import posixpath
import queue
import re
import secrets
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from alf_lite.callbacks.callback import Callback, Trainer, numbers_in
from alf_lite.config.arguments import configurable
from alf_lite.config.trust import masked
from alf_lite.errors import UserError, import_extra
from alf_lite.storage.run_folder import METRICS_FILE
from alf_lite.system.files import write_atomically

_FIRST_PAUSE, _LONGEST_PAUSE = 0.1, 5.0
# How long the end of training waits for what is still unsent, and how long the end of the process then does.
_SECONDS_AT_THE_END, _SECONDS_AT_EXIT = 15.0, 600.0
_LONGEST_MLFLOW_NAME = 250

_log = logging.getLogger(__name__)


class Sender:
    """Each call gets what ``connect`` returned, and is repeated until it succeeds.

    The first attempt to connect is made at once. Unless its error ``is_outage``, the run is refused.
    """

    def __init__(
        self, name: str, connect: Callable[[], Any], is_outage: Callable[[Exception], bool], address: str = ""
    ) -> None:
        self._name, self._address, self._is_down = name, address, False
        self._calls: queue.SimpleQueue[Callable[[Any], object] | None] = queue.SimpleQueue()
        self._connect, self._connection, self._is_abandoned = connect, None, False
        try:
            self._connection = connect()
        except Exception as error:
            if not is_outage(error):
                raise UserError(f"{name} cannot start ({self._cause(error)}). Check its arguments.") from None
            self._note_outage(error)
        self._thread = threading.Thread(target=self._send_all, daemon=True)
        self._thread.start()

    def send(self, call: Callable[[Any], object]) -> None:
        self._calls.put(call)

    def close(self, is_interrupted: bool) -> None:
        self._calls.put(None)
        self._thread.join(_SECONDS_AT_THE_END)
        self._is_abandoned = is_interrupted
        if self._thread.is_alive() and not is_interrupted:
            _log.info("%s is behind. This process will wait up to %d s for it.", self._name, _SECONDS_AT_EXIT)
            atexit.register(self._thread.join, _SECONDS_AT_EXIT)

    def _send_all(self) -> None:
        for call in iter(self._calls.get, None):
            pause = _FIRST_PAUSE
            while not (self._is_abandoned or self._succeeds(call)):
                time.sleep(pause)
                pause = min(2 * pause, _LONGEST_PAUSE)

    def _succeeds(self, call: Callable[[Any], object]) -> bool:
        try:
            self._connection = self._connection or self._connect()
            call(self._connection)
        except Exception as error:
            self._note_outage(error)
            return False
        self._is_down = False
        return True

    def _note_outage(self, error: Exception) -> None:
        if not self._is_down:
            _log.warning("%s cannot send (%s). Training goes on, and it will catch up.", self._name, self._cause(error))
        self._is_down = True

    def _cause(self, error: Exception) -> str:
        """A library may quote any part of an address, so its text is left out where that holds a password."""
        if masked(self._address) != self._address and not isinstance(error, ImportError):
            return f"{getattr(error, 'error_code', None) or type(error).__name__} from {masked(self._address)}"
        words = (masked(word) for word in re.split(r"(?=\bhttp)", " ".join(str(error).split())[:2000]))
        return f"{type(error).__name__}: {''.join(words)[:300].rstrip('.')}"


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

    def on_start(self, trainer: Trainer) -> None:
        wandb, root_dir = import_extra("wandb", "wandb"), trainer.config.root_dir
        self._sender: Sender | None = None
        if not trainer.is_main:
            return
        own = {"id": _kept_id(root_dir, "wandb", lambda: secrets.token_hex(4)), "resume": "allow", "dir": root_dir}
        # "create_new" leaves alone any run that the program itself has open.
        own |= {"project": self.project, "name": self.name or _name_of(root_dir), "reinit": "create_new"}
        # Its metadata has the command line, and its code the script and a diff. Any of them may hold a password.
        private, given = {"x_disable_meta": True, "save_code": False}, self.options.get("settings") or {}
        settings = private | given if isinstance(given, dict) else given.model_copy(update=private)

        def connect() -> Any:
            run = wandb.init(**own | self.options | {"settings": settings})
            run.config.update(trainer.settings, allow_val_change=True)
            # Its own step may only rise, but ours goes back when a run resumes after a crash.
            run.define_metric("*", step_metric=_axis(trainer))
            return run

        def is_outage(error: Exception) -> bool:
            is_refusal = isinstance(error, wandb.errors.AuthenticationError)
            return isinstance(error, wandb.errors.CommError | ConnectionError | TimeoutError) and not is_refusal

        self._sender = Sender("WandbLogger", connect, is_outage)

    def on_metrics(self, trainer: Trainer, metrics: dict[str, Any]) -> None:
        if self._sender:
            numbers = numbers_in(metrics)
            self._sender.send(lambda run: run.log(numbers))

    def on_end(self, trainer: Trainer) -> None:
        if self._sender:
            error = sys.exception()
            self._sender.send(lambda run: run.finish(exit_code=int(error is not None)))
            self._sender.close(isinstance(error, KeyboardInterrupt))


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

    def on_start(self, trainer: Trainer) -> None:
        self._mlflow, root_dir = import_extra("mlflow", "mlflow"), trainer.config.root_dir
        self._sender: Sender | None = None
        if not trainer.is_main:
            return
        path = Path(root_dir or "", METRICS_FILE)
        earlier = path.read_text(encoding="utf-8-sig").splitlines() if root_dir else []

        def catch_up(run: _MlflowRun) -> None:
            """Send the lines that a kill or an outage has kept from it."""
            last = run.client.get_run(run.id).data.metrics.get("iteration", -1)
            lines = [line for line in map(json.loads, earlier) if line["iteration"] > last]
            run.client.log_batch(run.id, [each for line in lines for each in self._entities(trainer, line)])

        address = self.tracking_uri or os.getenv("MLFLOW_TRACKING_URI", "")
        self._sender = Sender("MlflowLogger", lambda: self._connect(trainer), self._is_outage, address)
        self._sender.send(catch_up)

    def on_metrics(self, trainer: Trainer, metrics: dict[str, Any]) -> None:
        if self._sender:
            entities = self._entities(trainer, metrics)
            self._sender.send(lambda run: run.client.log_batch(run.id, entities))

    def on_end(self, trainer: Trainer) -> None:
        if self._sender:
            error = sys.exception()
            status = "FINISHED" if error is None else "KILLED" if isinstance(error, KeyboardInterrupt) else "FAILED"
            self._sender.send(lambda run: run.client.set_terminated(run.id, status))
            self._sender.close(status == "KILLED")

    def _connect(self, trainer: Trainer) -> "_MlflowRun":
        client, root_dir = self._mlflow.MlflowClient(self.tracking_uri), trainer.config.root_dir
        experiment = client.get_experiment_by_name(self.experiment)
        experiment_id = experiment.experiment_id if experiment else client.create_experiment(self.experiment)

        def create() -> str:
            return client.create_run(experiment_id, run_name=self.name or _name_of(root_dir)).info.run_id

        # An id means something only in its own store and experiment.
        run_id = _kept_id(root_dir, "mlflow", create, place=f"{client.tracking_uri} {experiment_id}")
        client.update_run(run_id, "RUNNING")
        # A parameter cannot change, so one that a resumed run has changed becomes a tag.
        known, entities = client.get_run(run_id).data.params, self._mlflow.entities
        settings = {name: str(value) for name, value in _with_mlflow_names(trainer.settings).items()}
        new = [entities.Param(name, value) for name, value in settings.items() if name not in known]
        tags = [entities.RunTag(name, value) for name, value in settings.items() if known.get(name, value) != value]
        client.log_batch(run_id, params=new, tags=tags)
        return _MlflowRun(client, run_id)

    def _entities(self, trainer: Trainer, metrics: dict[str, Any]) -> list[Any]:
        when, step, numbers = int(1000 * time.time()), metrics[_axis(trainer)], _with_mlflow_names(numbers_in(metrics))
        return [self._mlflow.entities.Metric(name, value, when, step) for name, value in numbers.items()]

    def _is_outage(self, error: Exception) -> bool:
        """MLflow gives a failed connection the status 500. A database's driver raises errors of its own."""
        if isinstance(error, self._mlflow.MlflowException):
            return (status := error.get_http_status_code()) >= 500 or status == 429
        return isinstance(error, OSError) or type(error).__name__ == "OperationalError"


class _MlflowRun(NamedTuple):
    client: Any
    id: str


def _kept_id(root_dir: str | None, tracker: str, create: Callable[[], str], place: str = "") -> str:
    """The id that the run folder keeps for that tracker and place, or else a new one."""
    if not root_dir:
        return create()
    path = Path(root_dir, f"{tracker}_run.txt")
    kept, _, kept_digest = (path.read_text(errors="replace").strip() if path.exists() else "").partition(" ")
    # Guesses at a password could be tested against a digest of the whole address, which earlier releases wrote.
    if kept_digest not in (_digest(masked(place)), _digest(place)) or not re.fullmatch(r"\w+", kept):
        kept = create()
    write_atomically(path, f"{kept} {_digest(masked(place))}\n")
    return kept


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _name_of(root_dir: str | None) -> str | None:
    return Path(root_dir).resolve().name if root_dir else None


def _axis(trainer: Trainer) -> str:
    return "iteration" if trainer.config.dataset else "env_steps"


def _with_mlflow_names(values: dict[str, Any]) -> dict[str, Any]:
    """MLflow refuses brackets and the like, so ``extra/alpha[0]`` becomes ``extra/alpha_0_``. No two names merge."""
    renamed = {}
    for name, value in values.items():
        plain = re.sub(r"[^\w./ -]", "_", name)
        if posixpath.normpath(plain) != plain or plain.startswith((".", "/")):  # Its stores may use a name as a path.
            plain = re.sub(r"[./]", "_", plain) or "_"
        if len(plain) > _LONGEST_MLFLOW_NAME or plain in renamed or (plain != name and plain in values):
            plain = f"{plain[: _LONGEST_MLFLOW_NAME - 17]}_{_digest(name)}"
        renamed[plain] = value
    return renamed
