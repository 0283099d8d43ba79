"""Replay: one buffer for any nest, and the parts that combine with it."""

from alf_lite.replay.buffer import ReplayBuffer
from alf_lite.replay.hindsight import Hindsight
from alf_lite.replay.trajectories import TrajectoryWriter, load_trajectories

__all__ = ["Hindsight", "ReplayBuffer", "TrajectoryWriter", "load_trajectories"]
