"""alf_lite: reinforcement learning in PyTorch. Subclass ``Algorithm``; the rest is given."""

from typing import TYPE_CHECKING

from alf_lite.system.lazy_imports import lazy_exports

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
    from alf_lite.algorithm import Algorithm
    from alf_lite.api.distillation import DistillationAlgorithm
    from alf_lite.api.policy import Policy
    from alf_lite.api.training import load, train
    from alf_lite.callbacks.callback import Callback
    from alf_lite.config.arguments import Range, configurable
    from alf_lite.config.conf import Conf
    from alf_lite.config.trainer_config import TrainerConfig
    from alf_lite.data_structures import AlgStep, Experience, LossInfo, StepType, TimeStep
    from alf_lite.distributed.pool import Collectors
    from alf_lite.errors import UserError
    from alf_lite.playback.play import play
    from alf_lite.playback.video import VideoRecorder
    from alf_lite.specs import BoundedTensorSpec, TensorSpec
    from alf_lite.storage.checkpointer import Checkpointer
    from alf_lite.trainer.rl_trainer import RLTrainer
    from alf_lite.training.debug import check_algorithm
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
