"""The version of the rules by which networks are built. A run keeps the one that its weights were trained under."""

import contextlib
import re
from typing import Any

import torch

from alf_lite.settings.pretrained import run_at
from alf_lite.settings.trainer_config import LATEST_MODEL_VERSION, TrainerConfig


def model_version_of(config: TrainerConfig) -> int:
    """The config's own; else that of the run's newest checkpoint, or of the one that it starts from."""
    if config.model_version:
        return config.model_version
    for folder in map(run_at, filter(None, (config.root_dir, config.init_from))):
        places = [folder, *folder.glob("ckpt-*"), *folder.glob("train/*/ckpt-*")]
        saved = [path for path in places if re.fullmatch(r"ckpt--?\d+", path.name)]
        for path in sorted(saved, key=lambda path: -int(path.name.removeprefix("ckpt-"))):
            with contextlib.suppress(Exception):  # Loading the checkpoint names any damage.
                return saved_model_version(torch.load(path / "model.pt", "cpu", weights_only=True, mmap=True))
    return LATEST_MODEL_VERSION


def saved_model_version(content: dict[str, Any]) -> int:
    """Of a checkpoint's file. Format version 1 does not state it."""
    return int(content.get("model_version", 1))
