"""alf_lite: reinforcement learning in PyTorch. Subclass ``Algorithm``; the rest is given."""

from alf_lite._exports import lazy_exports

_MODULES = [
    "algorithms",
    "common",
    "environments",
    "metrics",
    "nest",
    "networks",
    "ops",
    "optimizers",
    "replay",
    "schedules",
    "summary",
    "transformers",
    "tuning",
]
_SOURCES = {
    **{name: name for name in _MODULES},
    **dict.fromkeys(["AlgStep", "Experience", "LossInfo", "StepType", "TimeStep"], "data_structures"),
    **dict.fromkeys(["BoundedTensorSpec", "TensorSpec"], "specs"),
    "Algorithm": "algorithms.algorithm",
    "Checkpointer": "trainers.checkpointer",
    "Collectors": "distributed.collectors",
    "Conf": "conf.conf",
    "RLTrainer": "trainers.rl_trainer",
    "TrainerConfig": "config",
    "UserError": "errors",
    "VideoRecorder": "playback.recorder",
    "check_algorithm": "algorithms.checking",
    "play": "playback.player",
}
__all__ = sorted(_SOURCES)
__getattr__ = lazy_exports(__name__, _SOURCES)
