"""Optimizers, built without parameters. Every hyperparameter takes a number or a schedule."""

from alf_lite.optimizers.base import SGD, Adam, AdamW, Optimizer, RMSprop
from alf_lite.optimizers.from_torch import TorchOptimizer
from alf_lite.optimizers.muon import Muon

__all__ = ["SGD", "Adam", "AdamW", "Muon", "Optimizer", "RMSprop", "TorchOptimizer"]
