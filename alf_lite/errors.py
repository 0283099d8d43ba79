"""The public names of ``alf_lite.checks.errors``."""

from alf_lite.checks.errors import UserError, WorkerError

__all__ = ["UserError", "WorkerError"]
