"""The public names of ``alf_lite.data.steps``."""

from alf_lite.data.steps import AlgStep, BatchInfo, Experience, LossInfo, StepType, TimeStep, make_experience

__all__ = ["AlgStep", "BatchInfo", "Experience", "LossInfo", "StepType", "TimeStep", "make_experience"]
