"""Nests of tensors as bytes, between a run's own processes."""

import io
import pickle
from typing import Any

import numpy as np
import torch


def pack(value: Any) -> bytes:
    """A pickle whose tensors travel as arrays: several times quicker than torch's way, and off any GPU."""
    file = io.BytesIO()
    pickler = pickle.Pickler(file, pickle.HIGHEST_PROTOCOL)
    pickler.dispatch_table = {torch.Tensor: lambda tensor: (_tensor, (tensor.numpy(force=True),))}
    pickler.dump(value)
    return file.getvalue()


unpack = pickle.loads


def _tensor(array: np.ndarray) -> torch.Tensor:
    return torch.from_numpy(array)
