"""alf_lite: reinforcement learning in PyTorch. Subclass ``Algorithm``; the rest is given."""

from typing import TYPE_CHECKING

from alf_lite.processes.lazy_imports import lazy_exports

if TYPE_CHECKING:
    from alf_lite import (
        algorithms,
        callbacks,
        common,
        environments,
        metrics,
        nest,
        networks,
        ops,
        optimizers,
        replay,
        schedules,
        sources,
        summary,
        transformers,
        tuning,
    )
    from alf_lite.algorithms.algorithm import Algorithm
    from alf_lite.algorithms.checking import check_algorithm
    from alf_lite.api.distillation import DistillationAlgorithm
    from alf_lite.api.loading import load
    from alf_lite.api.policy import Policy
    from alf_lite.api.training import train
    from alf_lite.callbacks.callback import Callback
    from alf_lite.checks.errors import UserError
    from alf_lite.checks.ranges import Range
    from alf_lite.data.specs import BoundedTensorSpec, TensorSpec
    from alf_lite.data.steps import AlgStep, Experience, LossInfo, StepType, TimeStep
    from alf_lite.distributed.collectors import Collectors
    from alf_lite.playback.player import play
    from alf_lite.playback.recorder import VideoRecorder
    from alf_lite.settings.conf import Conf
    from alf_lite.settings.declaring import configurable
    from alf_lite.settings.trainer_config import TrainerConfig
    from alf_lite.storage.checkpointer import Checkpointer
    from alf_lite.trainers.rl_trainer import RLTrainer
else:
    __getattr__ = lazy_exports(__name__, __file__)

__all__ = [
    "AlgStep",
    "Algorithm",
    "BoundedTensorSpec",
    "Callback",
    "Checkpointer",
    "Collectors",
    "Conf",
    "DistillationAlgorithm",
    "Experience",
    "LossInfo",
    "Policy",
    "RLTrainer",
    "Range",
    "StepType",
    "TensorSpec",
    "TimeStep",
    "TrainerConfig",
    "UserError",
    "VideoRecorder",
    "algorithms",
    "callbacks",
    "check_algorithm",
    "common",
    "configurable",
    "environments",
    "load",
    "metrics",
    "nest",
    "networks",
    "ops",
    "optimizers",
    "play",
    "replay",
    "schedules",
    "sources",
    "summary",
    "train",
    "transformers",
    "tuning",
]
