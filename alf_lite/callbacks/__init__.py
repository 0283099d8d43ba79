"""Callbacks: code that runs as training goes on."""

from alf_lite.callbacks.callback import Callback
from alf_lite.callbacks.trackers import MlflowLogger, WandbLogger

__all__ = ["Callback", "MlflowLogger", "WandbLogger"]
