"""The spaces that a dataset was recorded with. They let a run train on it with no environment."""

import copy
import os
from collections.abc import Mapping
from typing import Any

import gymnasium as gym

from alf_lite.checks.errors import UserError
from alf_lite.data import nest
from alf_lite.environments.spaces import leaves_of
from alf_lite.replay.trajectories import minari_dataset, recorded_specs
from alf_lite.settings.trainer_config import Paths
from alf_lite.storage.stored_specs import StoredSpecs


class SpacesAlone(gym.Env[Any, Any]):
    """Has the spaces of a dataset, and cannot be stepped."""

    def __init__(self, dataset: Paths) -> None:
        path = next(iter(_paths(dataset)))
        if not (found := _spaces_at(path)):
            raise UserError(
                f"{path} holds no episode that says which spaces it was recorded with. Name its environment with --env."
            )
        self.observation_space, self.action_space = found

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        return copy.deepcopy(self.observation_space).sample(), {}

    def step(self, action: Any) -> Any:
        raise UserError("this run has only a dataset. Name an environment with --env.")


def check_actions(dataset: Paths, env: Any) -> None:
    """Arrays of the right shape would pass for actions with other bounds, and be clipped without a word."""
    for path in _paths(dataset):
        found, spaces = _spaces_at(path), getattr(env, "gym_spaces", None)
        actions = [nest.flatten(leaves_of(each[1], "action")) for each in (found, spaces)] if found and spaces else []
        for recorded, own in zip(*actions, strict=False):
            if recorded.shape == own.shape and ((recorded.low != own.low) | (recorded.high != own.high)).any():
                raise UserError(
                    f"{path} does not fit this environment: its {own.name} is {recorded.space}, not {own.space}."
                )


def _paths(dataset: Paths) -> list[str]:
    return [os.path.expanduser(each) for each in (dataset if isinstance(dataset, Mapping) else [dataset])]


def _spaces_at(path: str) -> tuple[Any, Any] | None:
    if not os.path.exists(path):
        raise UserError(f"TrainerConfig.dataset names {path}, which does not exist.")
    if (dataset := minari_dataset(path)) is not None:
        return dataset.observation_space, dataset.action_space
    specs = (text := recorded_specs(path)) and StoredSpecs.parse(text, f"the specs array in {path}")
    return specs.gym_spaces if specs else None
