"""Data transformers: what happens to a step between the environment, or replay, and the algorithm."""

from alf_lite.transformers.base import DataTransformer, SequentialDataTransformer
from alf_lite.transformers.normalizer import ObservationNormalizer
from alf_lite.transformers.observations import ImageScaleTransformer, PreviousStepInputs
from alf_lite.transformers.rewards import RewardClipping, RewardNormalizer, RewardScaling
from alf_lite.transformers.stacking import FrameStacker
from alf_lite.transformers.statistics import RunningMoments

__all__ = [
    "DataTransformer",
    "FrameStacker",
    "ImageScaleTransformer",
    "ObservationNormalizer",
    "PreviousStepInputs",
    "RewardClipping",
    "RewardNormalizer",
    "RewardScaling",
    "RunningMoments",
    "SequentialDataTransformer",
]
