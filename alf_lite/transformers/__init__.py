"""Data transformers: what happens to a step between the environment, or replay, and the algorithm."""

from alf_lite.transformers.base import DataTransformer, SequentialDataTransformer
from alf_lite.transformers.frames import FrameShrinker
from alf_lite.transformers.normalizers import ObservationNormalizer, RewardNormalizer
from alf_lite.transformers.springs import JointSprings
from alf_lite.transformers.statistics import RunningMoments
from alf_lite.transformers.steps import (
    FrameStacker,
    ImageScaleTransformer,
    PreviousStepInputs,
    RewardClipping,
    RewardScaling,
)

__all__ = [
    "DataTransformer",
    "FrameShrinker",
    "FrameStacker",
    "ImageScaleTransformer",
    "JointSprings",
    "ObservationNormalizer",
    "PreviousStepInputs",
    "RewardClipping",
    "RewardNormalizer",
    "RewardScaling",
    "RunningMoments",
    "SequentialDataTransformer",
]
