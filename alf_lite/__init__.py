"""alf_lite: reinforcement learning in PyTorch. Subclass ``Algorithm``; the rest is given."""

from alf_lite.processes.lazy_imports import lazy_exports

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
    **dict.fromkeys(["AlgStep", "Experience", "LossInfo", "StepType", "TimeStep"], "data.steps"),
    **dict.fromkeys(["BoundedTensorSpec", "TensorSpec"], "data.specs"),
    "Algorithm": "algorithms.algorithm",
    "Checkpointer": "trainers.checkpointer",
    "Collectors": "distributed.collectors",
    "Conf": "settings.conf",
    "RLTrainer": "trainers.rl_trainer",
    "TrainerConfig": "settings.trainer_config",
    "UserError": "checks.errors",
    "VideoRecorder": "playback.recorder",
    "check_algorithm": "algorithms.checking",
    "play": "playback.player",
}
__all__ = sorted(_SOURCES)
__getattr__ = lazy_exports(__name__, _SOURCES)
