"""Local Minari datasets, read as data alone.

Minari's own loader makes the environment that a dataset names if a space is missing, which runs any code. It also lets
Pillow guess each frame's format, and for PostScript Pillow starts an interpreter. So only its storage is used here.
"""

import contextlib
import importlib
import io
import json
import math
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces
from PIL import Image

from alf_lite import nest
from alf_lite.errors import import_extra
from alf_lite.replay.episode_files import LazyArray, OpenEpisode, refusing_damage

_MAX_SPACE_SIZE = 2**24


class MinariEpisodes:
    """The dataset whose ``metadata.json`` lies in the folder ``data``."""

    def __init__(self, data: Path) -> None:
        self._data = data
        import_extra("minari", "minari")
        with refusing_damage(f"{data} is not a whole Minari dataset"):
            metadata = json.loads((data / "metadata.json").read_bytes())
            if missing := {"observation_space", "action_space", "total_episodes", "data_format"} - metadata.keys():
                raise ValueError(f"metadata.json lacks {' and '.join(sorted(missing))}")
            read_space = importlib.import_module("minari.serialization").deserialize_space
            self.spaces = read_space(metadata["observation_space"]), read_space(metadata["action_space"])
            self.episode_ids = range(min(metadata["total_episodes"], sys.maxsize))
            self._is_hdf5 = metadata["data_format"] == "hdf5"
            storage = importlib.import_module("minari.dataset._storages").get_minari_storage(metadata["data_format"])
            self._storage = storage(data, *(_with_undecoded_frames(space) for space in self.spaces))

    @classmethod
    def at(cls, path: str | os.PathLike[str]) -> "MinariEpisodes | None":
        """The dataset in that folder or, where nothing has that path, the downloaded one with that id."""
        store = os.environ.get("MINARI_DATASETS_PATH", os.path.expanduser("~/.minari/datasets"))
        folder = Path(path) if os.path.exists(path) else Path(store, path)
        return cls(folder / "data") if (folder / "data" / "metadata.json").is_file() else None

    @contextlib.contextmanager
    def open(self, episode_id: int, max_bytes: int) -> Iterator[OpenEpisode]:
        """The episode's arrays, under the names that a trajectory file gives them."""
        with refusing_damage(f"{self._data} has no whole episode {episode_id}"):
            if self._is_hdf5:
                with importlib.import_module("h5py").File(self._data / "main_data.hdf5", "r") as file:
                    if _bytes_in(file, f"episode_{episode_id}") > max_bytes:
                        raise ValueError(f"it unpacks to more than {max_bytes / 1e9:,.1f} GB")
            (episode,) = self._storage.get_episodes([episode_id])
            terminations = np.ravel(episode["terminations"])
            fields = {
                "observation": _looks(self.spaces[0], episode["observations"]),
                "action": _looks(self.spaces[1], episode["actions"]),
                "reward": _looks(None, episode["rewards"]),
                "terminated": _looks(None, terminations[-1]),
                "discount": _looks(None, 1.0 - terminations),
                "env_info": _info_looks(episode.get("infos")),
            }
            yield dict(nest.flatten_with_paths(fields))


def _is_frame(space: Any) -> bool:
    """Whether Minari may have stored it as JPEG."""
    return isinstance(space, spaces.Box) and space.dtype == np.uint8 and min(space.shape[:2], default=0) >= 32


def _with_undecoded_frames(space: Any) -> Any:
    """The storage hands over as it is whatever belongs to a space of a type that it does not know."""
    if isinstance(space, spaces.Dict):
        return spaces.Dict({key: _with_undecoded_frames(part) for key, part in space.items()})
    if isinstance(space, spaces.Tuple):
        return spaces.Tuple([_with_undecoded_frames(part) for part in space])
    if (space.max_length if isinstance(space, spaces.Text) else math.prod(space.shape)) > _MAX_SPACE_SIZE:
        raise ValueError(f"one of its spaces has more than {_MAX_SPACE_SIZE:,} entries")
    return spaces.Space() if _is_frame(space) else space


def _looks(space: Any, values: Any) -> Any:
    """A nest with a function for each array, as in an ``OpenEpisode``."""
    if isinstance(space, spaces.Dict):
        return {key: _looks(part, values[key]) for key, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(_looks(part, each) for part, each in zip(space, values, strict=True))
    if _is_frame(space):
        shape = len(values), *space.shape
        return lambda: LazyArray(shape, space.dtype, lambda: np.stack([_frame(each, space.shape) for each in values]))
    array = np.asarray(values)
    return lambda: LazyArray(array.shape, array.dtype, lambda: array)


def _info_looks(infos: Any) -> Any:
    """The same for the infos, which have no space and may be absent."""
    return {key: _looks(None, each) for key, each in (infos or {}).items() if isinstance(each, np.ndarray)}


def _frame(stored: Any, shape: tuple[int, ...]) -> np.ndarray:
    """Raw pixels have the frame's shape in HDF5, and are a list in Arrow."""
    if isinstance(stored, list) or np.shape(stored) == shape:
        return np.reshape(stored, shape)
    image = Image.open(io.BytesIO(stored), formats=["JPEG"])
    if (image.height, image.width) != shape[:2]:
        raise ValueError(f"a frame is {image.height} by {image.width}, but its space says {shape}")
    return np.asarray(image).reshape(shape)


def _bytes_in(group: Any, key: str) -> int:
    """What an HDF5 entry unpacks to. One that would draw on other files is refused."""
    h5py = importlib.import_module("h5py")
    if isinstance(group.get(key, getlink=True), h5py.HardLink | None):
        entry = group[key]
        if isinstance(entry, h5py.Group):
            return sum(_bytes_in(entry, name) for name in entry)
        if not (entry.external or entry.is_virtual):
            return entry.nbytes
    raise ValueError(f"{key} is a link to data elsewhere")
