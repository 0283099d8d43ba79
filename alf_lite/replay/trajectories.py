"""Episodes on disk, one ``.npz`` file each, with no pickle. docs/trajectories.md gives the format."""

import contextlib
import itertools
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from alf_lite import nest
from alf_lite.data_structures import LOST_OBSERVATION, AlgStep, Experience, StepType, TimeStep
from alf_lite.errors import UserError
from alf_lite.nest import Nest
from alf_lite.ops import tensors
from alf_lite.replay.episode_files import FORMAT_VERSION, StepSpecs, episode_files, number_in, open_episode, steps_of
from alf_lite.replay.minari_datasets import MinariEpisodes
from alf_lite.specs import TensorSpec
from alf_lite.system.files import replacing
from alf_lite.system.machine import memory_of

#: Reading takes a few copies, so an episode, or a dataset that is held whole, may fill only this share of the memory.
SHARE_OF_MEMORY = 1 / 8

Arrays = Mapping[str, np.ndarray]


class TrajectoryBuilder:
    """Takes raw batched steps, and gives the arrays of each episode when it ends."""

    def __init__(self, save_infos: bool) -> None:
        self._save_infos = save_infos
        self._open: dict[int, list[dict[str, np.ndarray]]] = {}

    def add(self, time_step: TimeStep, policy_step: AlgStep, env_ids: list[int] | None = None) -> list[Arrays]:
        """Take one step of every environment, or of those listed."""
        fields = {name: getattr(time_step, name) for name in ("observation", "reward", "discount")}
        fields["action"], lost = policy_step.output, nest.get_field(time_step.env_info, LOST_OBSERVATION)
        if self._save_infos:
            fields["env_info"] = time_step.env_info
            fields["policy_info"] = nest.map_structure(_parameters, policy_step.info)
        arrays = {path: leaf.numpy(force=True) for path, leaf in nest.flatten_with_paths(fields)}
        step_types, ended = time_step.step_type.tolist(), []
        for index in range(len(step_types)) if env_ids is None else env_ids:
            if step_types[index] == StepType.FIRST:
                self._open[index] = []
            self._open.setdefault(index, []).append({path: np.array(array[index]) for path, array in arrays.items()})
            if step_types[index] == StepType.LAST:
                ended.append(_joined(self._open.pop(index), is_lost=lost is not None and bool(lost[index] > 0)))
        return ended


def _joined(steps: list[dict[str, np.ndarray]], is_lost: bool) -> Arrays:
    columns = {path: np.stack([step[path] for step in steps]) for path in steps[0]}
    discount = columns.pop("discount")
    # The optional arrays come first, so that a damaged archive cannot lose only them.
    episode = {LOST_OBSERVATION: np.array(True)} if is_lost else {}
    if (discount[1:-1] != 1).any() or discount[-1] not in (0, 1):
        episode["discount"] = discount[1:]
    episode["terminated"] = np.array(discount[-1] == 0)
    for path, values in columns.items():
        is_answer = path.startswith(("action", "policy_info"))
        episode[path] = values[1:] if path == "reward" else values[:-1] if is_answer else values
    return episode


class TrajectoryWriter:
    """Takes raw batched steps and writes each episode when it ends, after those in ``folder``, and over none.

    Args:
        folder: it is made if it does not exist.
        save_infos: also write ``env_info`` and the policy's info.
        specs: a description of the environment's spaces, which each file carries.
    """

    def __init__(self, folder: str | os.PathLike[str], save_infos: bool = False, specs: str = "") -> None:
        self._specs = {"specs": specs} if specs else {}
        self._folder, self._builder = Path(folder), TrajectoryBuilder(save_infos)
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise UserError(f"cannot use {folder} as a folder for episodes: {error.strerror}.") from None
        self._numbers = itertools.count(1 + max(_numbered(self._folder), default=-1))
        #: The files that it has written.
        self.written: list[Path] = []

    def add(self, time_step: TimeStep, policy_step: AlgStep, env_ids: list[int] | None = None) -> None:
        """Take one step of every environment, or of those listed."""
        for episode in self._builder.add(time_step, policy_step, env_ids):
            self.write(episode)

    def write(self, episode: Mapping[str, Any]) -> None:
        """Write a whole episode, given as the format's arrays."""
        version = FORMAT_VERSION if {"discount", LOST_OBSERVATION} & episode.keys() else 1
        arrays: dict[str, Any] = {"format_version": version, **self._specs, **episode}
        for number in self._numbers:
            name = self._folder / f"episode-{number:06d}.npz"
            with contextlib.suppress(FileExistsError):
                with replacing(name, exist_ok=False) as path, path.open("xb") as file:
                    np.savez_compressed(file, allow_pickle=False, **arrays)
                return self.written.append(name)


def load_trajectories(path: str | os.PathLike[str], observation_spec: Nest, action_spec: Nest) -> Experience:
    """The episodes of a folder, one file or a local Minari dataset, end to end as ``[N, 1]`` time steps.

    Args:
        path: the folder or file, or the dataset's id.
        observation_spec, action_spec: the environment's, which the episodes must fit.
    """
    first = episode_reader(path, (observation_spec, action_spec, None))[0](0)
    read, count = episode_reader(path, (observation_spec, action_spec, TensorSpec(first.reward.shape[2:])))
    return tensors.concat([first, *map(read, range(1, count))], 0)


def episode_reader(
    path: str | os.PathLike[str], step_specs: StepSpecs, info_keys: Sequence[str] = ()
) -> tuple[Callable[[int], Experience], int]:
    """A function that reads one of those episodes from disk, given its index, and the number of episodes."""
    dataset, max_bytes = MinariEpisodes.at(path), int(SHARE_OF_MEMORY * memory_of(torch.device("cpu")))
    places: Sequence[Any] = dataset.episode_ids if dataset else episode_files(Path(path))

    def read(index: int) -> Experience:
        place = places[index]
        with dataset.open(place, max_bytes) if dataset else open_episode(place) as arrays:
            name = f"{path} episode {place}" if dataset else str(place)
            steps = steps_of(name, arrays, step_specs, max_bytes, info_keys)
        return tensors.map_tensors(lambda leaf: leaf[:, None], steps)

    if not places:
        raise UserError(f"{path} holds no episodes. Record some with: play --out {path}")
    return read, len(places)


def written_after(folder: Path, iteration: int) -> list[Path]:
    """The episodes that training wrote after that iteration, newest first. Those of other writers are not listed."""
    later = []
    for _, file in sorted(_numbered(folder).items(), reverse=True):
        with contextlib.suppress(UserError), open_episode(file) as arrays:
            if number_in(arrays, "iteration") <= iteration:
                break
            later.append(file)
    return later


def _numbered(folder: Path) -> dict[int, Path]:
    named = ((path.stem.removeprefix("episode-"), path) for path in folder.glob("episode-*.npz"))
    return {int(number): path for number, path in named if number.isdecimal()}


def _parameters(leaf: Any) -> Any:
    return leaf if isinstance(leaf, torch.Tensor) else tensors.take_apart(leaf)[0]
