"""The spaces that a dataset was recorded with. They let a run train on it with no environment."""

import copy
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

from alf_lite.checks.errors import UserError
from alf_lite.data import nest
from alf_lite.data.specs import BoundedTensorSpec, TensorSpec
from alf_lite.environments.batched import spec_of
from alf_lite.environments.spaces import leaves_of
from alf_lite.replay.episode_files import episode_files, specs_in
from alf_lite.replay.minari_datasets import MinariEpisodes
from alf_lite.settings.trainer_config import Paths
from alf_lite.sources.episodes import weights_of
from alf_lite.storage.stored_specs import StoredSpecs


class SpacesAlone(gym.Env[Any, Any]):
    """Has the spaces of a dataset, and cannot be stepped."""

    def __init__(self, dataset: Paths) -> None:
        for _, specs in _recorded_specs(dataset):
            if specs.gym_spaces:
                self.observation_space, self.action_space = specs.gym_spaces
                self.reward_space = gym.spaces.Box(-np.inf, np.inf, specs.reward.shape)
                return
        raise UserError(
            f"{next(iter(weights_of(dataset)))} holds no episode that says which spaces it was recorded with. Name its "
            "environment with --env."
        )

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        return copy.deepcopy(self.observation_space).sample(), {}

    def step(self, action: Any) -> Any:
        raise UserError("this run has only a dataset. Name an environment with --env.")


def check_actions(paths: Paths, env: Any) -> None:
    """Arrays of the right shape would pass for actions with other bounds, and be clipped without a word."""
    own = dict(nest.flatten_with_paths(env.action_spec(), "action"))
    for place, specs in _recorded_specs(paths):
        for name, recorded in nest.flatten_with_paths(specs.action, "action"):
            is_comparable = all(isinstance(each, BoundedTensorSpec) for each in (recorded, own.get(name)))
            if is_comparable and recorded.shape == own[name].shape and not _have_like_bounds(recorded, own[name]):
                raise UserError(
                    f"{place} does not fit this environment: its {name} runs from {_bounds(recorded)}, not from "
                    f"{_bounds(own[name])}. Give the environment the wrappers that it was recorded with."
                )


def _have_like_bounds(first: BoundedTensorSpec, second: BoundedTensorSpec) -> bool:
    return bool(np.all((first.minimum == second.minimum) & (first.maximum == second.maximum)))


def _bounds(spec: BoundedTensorSpec) -> str:
    return " ".join(f"{spec.minimum!s} to {spec.maximum!s}".split())


def _recorded_specs(paths: Paths) -> Iterator[tuple[str, StoredSpecs]]:
    """Each description of the spaces that is found there, with the first place that has it."""
    for path in weights_of(paths):
        if dataset := MinariEpisodes.at(path):
            action = nest.map_structure(spec_of, leaves_of(dataset.spaces[1], "action"))
            yield path, StoredSpecs(1, (), action, TensorSpec(()), None, dataset.spaces)
        elif not os.path.exists(path):
            raise UserError(
                f"TrainerConfig names {path}, which does not exist. If it is a Minari id, run: minari download {path}"
            )
        else:
            seen = {hash("")}
            for file in episode_files(Path(path)):
                if hash(text := specs_in(file)) not in seen:
                    seen.add(hash(text))
                    if specs := StoredSpecs.parse(text, f"the specs array in {file}"):
                        yield str(file), specs
