"""Checks of numbers that users give."""

import math
import numbers
from typing import Any

from alf_lite.checks.errors import UserError


def whole_number(label: str, value: Any, minimum: int = 0) -> int:
    """``value`` as an int; ``1e6`` counts as one."""
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not (is_number and math.isfinite(value) and value == int(value) and value >= minimum):
        raise UserError(f"{label} must be a whole number of at least {minimum}, not {value!r}.")
    return int(value)
