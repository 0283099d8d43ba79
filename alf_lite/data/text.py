"""Text as numbers. It needs no table of characters, so an environment and a dataset always agree on it."""

from typing import Any

import numpy as np

from alf_lite.checks.errors import UserError


def code_points(text: Any, length: int, name: str) -> np.ndarray:
    """One string or a batch of them as ``[..., length]`` Unicode code points, padded with 0."""
    strings = np.asarray(text)
    if strings.dtype.kind != "U" or (np.char.str_len(strings) > length).any():
        raise UserError(f"{name} must be text of at most {length} characters, not {text!r:.80}.")
    return strings.astype(f"U{length}", order="C")[..., None].view(np.uint32).astype(np.int64)
