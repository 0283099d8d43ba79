"""Optimizers, built without parameters. Every hyperparameter takes a number or a schedule."""

from alf_lite.optimizers.from_torch import TorchOptimizer
from alf_lite.optimizers.rules import SGD, Adam, AdamW, Optimizer, RMSprop

__all__ = ["SGD", "Adam", "AdamW", "Optimizer", "RMSprop", "TorchOptimizer"]
