"""Whether given numbers belong to an integer space."""

from typing import Any

import numpy as np


def stray_value(values: np.ndarray, low: Any, high: Any) -> str | None:
    """Words for the first value that is not a whole number within its bounds, if there is one."""
    fits = (values >= low) & (values <= high)
    if values.dtype.kind == "f":
        fits &= values == np.round(values)
    if fits.all():
        return None
    value, low, high = (np.broadcast_to(each, fits.shape)[~fits][0] for each in (values, low, high))
    return f"{value!s}, but its space holds whole numbers from {low} to {high}"
