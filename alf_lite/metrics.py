"""The public names of ``alf_lite.runtime.metrics``."""

from alf_lite.runtime.metrics import AverageEpisodeLengthMetric, AverageInfoMetric, AverageReturnMetric, Episode

__all__ = ["AverageEpisodeLengthMetric", "AverageInfoMetric", "AverageReturnMetric", "Episode"]
