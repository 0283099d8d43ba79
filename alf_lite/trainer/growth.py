"""When an observation proves longer than its padding, a run is built again with a greater length, and goes on."""

import gc
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from alf_lite import context
from alf_lite.algorithm import Algorithm, run_of
from alf_lite.config.conf import Conf
from alf_lite.config.reading import Reference
from alf_lite.errors import TooLongError, UserError
from alf_lite.padding import PADDED_LENGTHS
from alf_lite.storage import run_folder
from alf_lite.storage.rewinding import rewind
from alf_lite.trainer.rl_trainer import RLTrainer

_log = logging.getLogger(__name__)


def stated_lengths(conf: Conf) -> dict[str, Any]:
    stated = conf.get(PADDED_LENGTHS)
    stated = conf.get(stated.target) if isinstance(stated, Reference) and stated.is_macro else stated
    if not isinstance(stated, Mapping | None):
        raise UserError(f"{PADDED_LENGTHS} must be a dict, or None, not {stated!r}.")
    return dict(stated or {})


def lengthen(conf: Conf, lengths: Mapping[str, Any]) -> bool:
    """Have the conf state at least those lengths; returns whether that has changed it.

    They may come from somebody else's run, so only numbers under an observation's paths are taken.
    """
    stated = stated_lengths(conf)
    paths = [name for name in lengths if isinstance(name, str) and name.startswith("observation")]
    numbers = {name: lengths[name] for name in paths if type(lengths[name]) is type(stated.get(name, 0)) is int}
    if longer := {name: length for name, length in numbers.items() if length > stated.get(name, 0)}:
        conf.bind(PADDED_LENGTHS, stated | longer)
    return bool(longer)


class Growth:
    """Follows the attempts to use one conf. Each builds anew, within ``with growth``, until ``is_done``."""

    def __init__(self, conf: Conf) -> None:
        self._conf, self._problem = conf, ""
        self._shapes: dict[str, Any] | None = None
        self._trainer: RLTrainer | None = None
        self._has_updated = self._owes_report = self._has_stopped = self._starts_afresh = False
        self.is_done, self._owed_steps = False, 0

    def __enter__(self) -> None:
        self._starts_afresh = False

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        """A ``TooLongError`` ends only the attempt."""
        if isinstance(error, TooLongError):
            self._grow(error)
        self.is_done = error is None and not self._starts_afresh
        return isinstance(error, TooLongError)

    def _grow(self, error: TooLongError) -> None:
        """Raises the error again where another attempt cannot help."""
        if trainer := self._trainer:
            run, self._trainer = run_of(trainer.algorithm), None
            self._has_updated = run.iteration > 0 and not run.warming_up
            self._owes_report, self._has_stopped = trainer.owes_report, run.stopped
            self._owed_steps = run.env_steps - run.steps_before
        # Other learners would not start again with this one.
        if context.current().learners.size > 1 or not lengthen(self._conf, error.lengths):
            raise error
        self._problem = error.problem
        _log.info("%s. Going on with %s = %s.", error.problem, PADDED_LENGTHS, stated_lengths(self._conf))

    def check(self, algorithm: Algorithm) -> None:
        """Refuse an algorithm that the last attempt's weights do not fit."""
        if self._has_other_weights(algorithm):
            raise self._refusal(algorithm)

    def resumes_in(self, trainer: RLTrainer) -> bool:
        """Whether it can take over from the last attempt. If not, the folder is made ready for a fresh start."""
        if self._problem:
            gc.collect()  # The last attempt's replay must go before this one's is allocated.
        if self._has_other_weights(trainer.algorithm):
            if self._has_updated:
                raise self._refusal(trainer.algorithm)
            self._owes_report, self._has_stopped, self._starts_afresh = False, False, True
            with run_folder.locked(folder := str(trainer.config.root_dir)):
                Path(folder, run_folder.UNSAVED).touch()
                rewind(Path(folder), run_of(trainer.algorithm))  # It has not resumed, so it is at iteration 0.
            return False
        self._trainer, trainer.owed_steps = trainer, self._owed_steps
        trainer.owes_report, run_of(trainer.algorithm).stopped = self._owes_report, self._has_stopped
        return True

    def _has_other_weights(self, algorithm: Algorithm) -> bool:
        shapes = {name: getattr(each, "shape", None) for name, each in algorithm.state_dict().items()}
        before, self._shapes = self._shapes, shapes
        return before is not None and before != shapes

    def _refusal(self, algorithm: Algorithm) -> UserError:
        return UserError(
            f"{self._problem}, and the weights depend on that length. The run is saved in "
            f"{run_of(algorithm).config.root_dir}. Train a new one with {PADDED_LENGTHS} = "
            f"{stated_lengths(self._conf)} or more."
        )
