"""An environment's specs as text, in a run folder or a dataset. They let a run load or train with no environment."""

import ast
import copy
import dataclasses
import os
import textwrap
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Self

import gymnasium as gym
import numpy as np
from gymnasium import Space

from alf_lite import nest
from alf_lite.config import reading, values
from alf_lite.config.trainer_config import Paths
from alf_lite.environments.base import Environment, SpecsOnly
from alf_lite.environments.spaces import leaves_of
from alf_lite.environments.vector.batched import spec_of
from alf_lite.errors import UserError
from alf_lite.padding import padded
from alf_lite.replay.episode_files import episode_files, specs_in
from alf_lite.replay.minari_datasets import MinariEpisodes
from alf_lite.sources.stores import weights_of
from alf_lite.specs import BoundedTensorSpec, TensorSpec
from alf_lite.storage.migrations import current_name
from alf_lite.storage.weights import specs_file

# Parsing takes a few hundred bytes for each character.
_MOST_CHARACTERS = 2_000_000


class StoredSpecs(SpecsOnly):
    @classmethod
    def read(cls, root_dir: str | os.PathLike[str], checkpoint: int | str = "latest") -> "StoredSpecs | None":
        """Those of that checkpoint; ``None`` for a run that stored none, or none that ``parse`` can use."""
        if not (path := specs_file(Path(root_dir), checkpoint)).is_file():
            return None
        with path.open(encoding="utf-8-sig", errors="replace") as file:
            return cls.parse(file.read(_MOST_CHARACTERS + 1), str(path))

    @classmethod
    def parse(cls, text: str, place: str) -> "StoredSpecs | None":
        """The text is data, whoever wrote it. ``None`` if it is too long, or if a part could not be recorded."""
        if len(text) > _MOST_CHARACTERS:
            return None
        try:
            literal = nest.map_structure(current_name, ast.literal_eval(text))
            if None in values.names_in(literal):
                return None
            specs = cls(**values.decode_data(literal))
            specs._check()
        except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError) as error:
            reason = textwrap.shorten(str(error), 200)
            raise UserError(f"{place} is refused: {reason}. Without it, the specs come from the environment.") from None
        return specs

    def padded_to(self, lengths: Mapping[str, int]) -> Self:
        """The specs that the same environment has with those ``padded_lengths``."""
        if not (lengths and self.gym_spaces):
            return self
        space = padded(self.gym_spaces[0], lengths)
        observation = nest.map_structure(spec_of, leaves_of(space, "observation"))
        return dataclasses.replace(self, observation=observation, gym_spaces=(space, self.gym_spaces[1]))

    def _check(self) -> None:
        leaves = [*nest.flatten((self.observation, self.action)), self.reward]
        if not (all(isinstance(leaf, TensorSpec) for leaf in leaves) and type(self.batch_size) is int):
            raise ValueError("it must hold a batch size, and specs of the observation, the action and the reward")
        if self.gym_spaces is not None and [isinstance(each, Space) for each in self.gym_spaces] != [True, True]:
            raise ValueError("gym_spaces must be two spaces")

    def text(self) -> str:
        lines = "".join(f"  {name!r}: {reading.written(values.encode(part))},\n" for name, part in vars(self).items())
        return f"{{\n{lines}}}\n"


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


def check_actions(paths: Paths, env: Environment) -> None:
    """Arrays of the right shape would pass for actions with other bounds, and be clipped without a word."""
    own = dict(nest.flatten_with_paths(env.action_spec(), "action"))
    for place, specs in _recorded_specs(paths):
        for name, recorded in nest.flatten_with_paths(specs.action, "action"):
            is_comparable = all(isinstance(each, BoundedTensorSpec) for each in (recorded, own.get(name)))
            if not (is_comparable and recorded.shape == own[name].shape):
                continue
            if np.any((recorded.minimum != own[name].minimum) | (recorded.maximum != own[name].maximum)):
                raise UserError(
                    f"{place} does not fit this environment: its {name} runs from {_bounds(recorded)}, not from "
                    f"{_bounds(own[name])}. Give the environment the wrappers that it was recorded with."
                )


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
