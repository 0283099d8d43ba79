"""Search: over hyperparameters with ``Sweep``, and by reinforcement learning with the environments here."""

from alf_lite.tuning.architecture_search import ArchitectureSearchEnv, DigitsEvaluator, MathEnv
from alf_lite.tuning.online import Control, OnlineTuneEnv
from alf_lite.tuning.sweep import Sweep

__all__ = ["ArchitectureSearchEnv", "Control", "DigitsEvaluator", "MathEnv", "OnlineTuneEnv", "Sweep"]
