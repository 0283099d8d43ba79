"""The public names of ``alf_lite.data.steps``."""

from alf_lite.data.steps import AlgStep, BatchInfo, Experience, LossInfo, StepType, TimeStep

__all__ = ["AlgStep", "BatchInfo", "Experience", "LossInfo", "StepType", "TimeStep"]
