"""The errors that the commands report in one line."""

import difflib
import importlib
from collections.abc import Iterable, Mapping
from types import ModuleType


class UserError(ValueError):
    """A mistake that the user can fix. The message names the cause and the fix."""


class TooLongError(UserError):
    """An observation is longer than it is padded to. With these ``lengths`` in that ``setting`` it would fit."""

    def __init__(self, problem: str, setting: str, lengths: Mapping[str, int]) -> None:
        super().__init__(problem, setting, lengths)
        self.problem, self.setting, self.lengths = problem, setting, lengths

    def __str__(self) -> str:
        return f"{self.problem}. Set {self.setting} = {self.lengths}."


class WorkerError(RuntimeError):
    """A worker process raised or died. The message names it and holds its traceback."""


class WorkerLostError(WorkerError):
    """A worker died without saying why."""


def did_you_mean(word: str, known: Iterable[str], nearest: bool = False) -> str:
    """`` Did you mean 'x'?`` for a known word that is close, or with ``nearest`` however far; or else nothing."""
    known = sorted(known)
    close = difflib.get_close_matches(word, known, n=1) or [name for name in known if name.startswith(word)]
    close = close or difflib.get_close_matches(word, known if nearest else [], n=1, cutoff=0)
    return f" Did you mean {close[0]!r}?" if close else ""


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise UserError(f"{error.name} is not installed. {install_hint(extra)}") from error


def install_hint(extra: str) -> str:
    return f"In the alf_lite checkout, run: pip install '.[{extra}]'"


def message_of(error: Exception) -> str:
    """The error's text, without the calls that gin appends to it."""
    return str(error).partition("\n  In call to configurable")[0]


__all__ = ["UserError", "WorkerError"]
