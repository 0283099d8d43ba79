"""Episodes on disk, one ``.npz`` file each, with no pickle. docs/trajectories.md gives the format."""

import contextlib
import functools
import itertools
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from alf_lite.checks.errors import UserError, import_extra
from alf_lite.checks.members import stray_value
from alf_lite.data import nest, specs
from alf_lite.data.nest import Nest
from alf_lite.data.steps import AlgStep, Experience, StepType, TimeStep
from alf_lite.ops import tensors

FORMAT_VERSION = 1

Arrays = Mapping[str, np.ndarray]


class TrajectoryBuilder:
    """Takes raw batched steps, and gives the arrays of each episode when it ends."""

    def __init__(self, save_infos: bool) -> None:
        self._save_infos = save_infos
        self._open: dict[int, list[dict[str, np.ndarray]]] = {}

    def add(self, time_step: TimeStep, policy_step: AlgStep, env_ids: list[int] | None = None) -> list[Arrays]:
        """Take one step of every environment, or of those listed."""
        fields = {"observation": time_step.observation, "action": policy_step.output, "reward": time_step.reward}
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
                ended.append(_joined(self._open.pop(index), terminated=bool(time_step.discount[index] == 0)))
        return ended


def _joined(rows: list[dict[str, np.ndarray]], terminated: bool) -> Arrays:
    episode = {"terminated": np.array(terminated)}
    for path in rows[0]:
        values = np.stack([row[path] for row in rows])
        is_answer = path.startswith(("action", "policy_info"))
        episode[path] = values[1:] if path == "reward" else values[:-1] if is_answer else values
    return episode


class TrajectoryWriter:
    """Takes raw batched steps and writes each episode when it ends, after those already in ``folder``.

    Args:
        folder: it is made if it does not exist.
        save_infos: also write ``env_info`` and the policy's info.
        specs: a description of the environment's spaces, which each file carries.
    """

    def __init__(self, folder: str | os.PathLike[str], save_infos: bool = False, specs: str = "") -> None:
        self._constants: dict[str, Any] = {"format_version": FORMAT_VERSION} | ({"specs": specs} if specs else {})
        self._folder, self._builder = Path(folder), TrajectoryBuilder(save_infos)
        self._folder.mkdir(parents=True, exist_ok=True)
        self._numbers = itertools.count(1 + max(_numbered(self._folder), default=-1))

    def add(self, time_step: TimeStep, policy_step: AlgStep, env_ids: list[int] | None = None) -> None:
        """Take one step of every environment, or of those listed."""
        for episode in self._builder.add(time_step, policy_step, env_ids):
            self.write(episode)

    def write(self, episode: Mapping[str, Any]) -> None:
        """Write a whole episode, given as the format's arrays."""
        target = self._folder / f"episode-{next(self._numbers):06d}.npz"
        partial = target.with_suffix(".partial")
        with partial.open("wb") as file:
            np.savez_compressed(file, allow_pickle=False, **self._constants, **episode)
        partial.replace(target)


def load_trajectories(path: str | os.PathLike[str], observation_spec: Nest, action_spec: Nest) -> Experience:
    """The episodes of a folder, one file or a local Minari dataset, end to end as ``[N, 1]`` rows.

    Args:
        path: the folder or file, or the dataset's id.
    """
    return tensors.concat([read() for read in episode_readers(path, observation_spec, action_spec)], 0)


def episode_readers(
    path: str | os.PathLike[str], observation_spec: Nest, action_spec: Nest
) -> list[Callable[[], Experience]]:
    """For each of those episodes, a function that reads it from disk."""
    source, dataset = Path(path), minari_dataset(path)

    def read(place: Any) -> Experience:
        name, arrays = (str(place), _read(place)) if dataset is None else _minari_episode(source, dataset[place])
        return tensors.map_tensors(lambda leaf: leaf[:, None], _experience(name, arrays, observation_spec, action_spec))

    if not (places := _files_at(source) if dataset is None else range(len(dataset))):
        raise UserError(f"{source} holds no episodes. Record some with: play --out {source}")
    return [functools.partial(read, place) for place in places]


def recorded_specs(path: str | os.PathLike[str]) -> str:
    """The ``specs`` that the first episode there carries, if any."""
    return "".join(str(_read(file).get("specs", "")) for file in _files_at(Path(path))[:1])


def minari_dataset(path: str | os.PathLike[str]) -> Any:
    """The Minari dataset in that folder, or ``None`` if it holds none."""
    data = Path(path, "data")
    return import_extra("minari", "minari").MinariDataset(data) if (data / "metadata.json").is_file() else None


def drop_after(folder: Path, iteration: int) -> None:
    """Remove the episodes that training wrote after that iteration. Those that anything else wrote stay."""
    for _, file in sorted(_numbered(folder).items(), reverse=True):
        with contextlib.suppress(UserError, KeyError):
            if _read(file)["iteration"] <= iteration:
                return
            file.unlink()


def _files_at(source: Path) -> list[Path]:
    return [source] if source.is_file() else sorted(source.glob("episode-*.npz"))


def _numbered(folder: Path) -> dict[int, Path]:
    named = ((path.stem.removeprefix("episode-"), path) for path in folder.glob("episode-*.npz"))
    return {int(number): path for number, path in named if number.isdecimal()}


def _parameters(leaf: Any) -> Any:
    return leaf if isinstance(leaf, torch.Tensor) else tensors.take_apart(leaf)[0]


def _read(file: Path) -> Arrays:
    try:
        with np.load(file, allow_pickle=False) as archive:
            arrays = dict(archive)
        version = int(arrays["format_version"])
    except Exception as error:  # A damaged byte can make zipfile, zlib or NumPy raise almost anything.
        raise UserError(f"{file} is not a whole trajectory file: {error}") from None
    if version > FORMAT_VERSION:
        raise UserError(f"{file} has format version {version}; this alf_lite reads up to {FORMAT_VERSION}. Upgrade it.")
    return arrays


def _minari_episode(folder: Path, episode: Any) -> tuple[str, Arrays]:
    fields = {"observation": episode.observations, "action": episode.actions, "reward": episode.rewards}
    arrays = {**dict(nest.flatten_with_paths(fields)), "terminated": episode.terminations[-1]}
    return f"{folder} episode {episode.id}", arrays


def _experience(name: str, arrays: Arrays, observation_spec: Nest, action_spec: Nest) -> Experience:
    if missing := [field for field in ("reward", "terminated") if field not in arrays]:
        raise UserError(f"{name} lacks {' and '.join(map(repr, missing))}.")
    if np.ndim(arrays["reward"]) == 0 or np.size(arrays["terminated"]) != 1:
        raise UserError(f"{name} needs a 'reward' for each step, and one 'terminated'.")
    length = len(arrays["reward"])

    def read(root: str, spec: Nest, rows: int) -> Nest:
        leaves = []
        for path, leaf in nest.flatten_with_paths(spec, root):
            shape = arrays[path].shape if path in arrays else "missing"
            if shape != (rows, *leaf.shape):
                raise UserError(f"{name} does not fit this environment: {path} is {shape}, not {(rows, *leaf.shape)}.")
            if arrays[path].dtype.kind not in "biuf" or not np.isfinite(arrays[path]).all():
                raise UserError(f"{name}: {path} holds NaN, infinity or something other than numbers.")
            has_levels = leaf.is_discrete and isinstance(leaf, specs.BoundedTensorSpec)
            if has_levels and (stray := stray_value(arrays[path], leaf.minimum, leaf.maximum)):
                raise UserError(f"{name}: {path} holds {stray}.")
            leaves.append(torch.tensor(arrays[path]).to(leaf.dtype))
        return nest.pack_sequence_as(spec, leaves)

    action, no_action = read("action", action_spec, length), specs.zeros(action_spec, (1,))
    reward = read("reward", specs.TensorSpec(arrays["reward"].shape[1:]), length)
    step_type, discount = torch.full((length + 1,), StepType.MID, dtype=torch.int32), torch.ones(length + 1)
    step_type[0], step_type[-1], discount[-1] = StepType.FIRST, StepType.LAST, float(not arrays["terminated"])
    return Experience(
        step_type,
        torch.cat([reward.new_zeros(1, *reward.shape[1:]), reward]),
        discount,
        read("observation", observation_spec, length + 1),
        tensors.concat([no_action, action], 0),
        torch.zeros(length + 1, dtype=torch.int32),
        nest.map_structure(_as_executed, tensors.concat([action, no_action], 0), action_spec),
    )


def _as_executed(action: torch.Tensor, spec: specs.TensorSpec) -> torch.Tensor:
    """The environment got each action clipped to its bounds. This also puts the placeholder on LAST within them."""
    return action.clamp(*spec.bounds()) if isinstance(spec, specs.BoundedTensorSpec) else action
