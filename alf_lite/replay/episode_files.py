"""Find and open ``.npz`` episodes. Anyone may have written them, so nothing is unpacked until its size is known."""

import contextlib
import functools
import io
import math
import os
import re
import zipfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.lib import format as npy

from alf_lite.checks.errors import UserError

#: Version 2 adds arrays that a reader of version 1 would overlook, so only a file that has one of them states it.
FORMAT_VERSION = 2
_MAX_HEADER_BYTES = 4096
_MAX_SPECS_CHARACTERS = 2_000_000


class LazyArray(NamedTuple):
    """An array that is still on disk."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    read: Callable[[], np.ndarray]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


#: For each array's name, a function that looks at its header.
OpenEpisode = Mapping[str, Callable[[], LazyArray]]


def episode_files(source: Path) -> list[Path]:
    """That file, or each ``.npz`` in that folder and below it that is not hidden, with numbers in their order."""
    if not source.is_dir():
        return [source] if source.exists() else []

    def refuse(error: OSError) -> None:
        raise UserError(f"cannot read {error.filename}: {error.strerror}.")

    files, visited = list[Path](), set[str]()
    for folder, subfolders, names in os.walk(source, onerror=refuse, followlinks=True):
        if (real := os.path.realpath(folder)) in visited:
            subfolders.clear()
            continue
        visited.add(real)
        subfolders[:] = sorted(name for name in subfolders if not name.startswith("."))
        files += [Path(folder, name) for name in names if name.lower().endswith(".npz") and not name.startswith(".")]
    return sorted(files, key=lambda file: (re.sub(r"\d+", lambda digits: digits[0].zfill(20), str(file)), file))


@contextlib.contextmanager
def refusing_damage(problem: str) -> Iterator[None]:
    """A damaged byte can make zipfile, zlib, NumPy or HDF5 raise almost anything."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        raise UserError(f"{problem}: {' '.join(str(error).split()) or type(error).__name__:.200}") from None


@contextlib.contextmanager
def open_episode(file: Path) -> Iterator[OpenEpisode]:
    with refusing_damage(f"{file} is not a whole trajectory file"):
        if not file.is_file():  # Opening a pipe would wait for ever.
            raise ValueError("it is no plain file")
        with zipfile.ZipFile(file) as archive:
            arrays = dict[str, Callable[[], LazyArray]]()
            for member in archive.infolist():
                archive.open(member).close()  # This compares the two copies of its name, so damage hides no array.
                if (name := member.filename.removesuffix(".npy")) in arrays:
                    raise ValueError(f"it has {name!r} twice")
                arrays[name] = functools.partial(_header, archive, member)
            if "format_version" in arrays and (version := number_in(arrays, "format_version")) > FORMAT_VERSION:
                raise UserError(
                    f"{file} has format version {version}; this alf_lite reads up to {FORMAT_VERSION}. Upgrade it."
                )
            yield arrays


def number_in(arrays: OpenEpisode, name: str) -> float:
    array = arrays[name]()
    if math.prod(array.shape) != 1 or array.dtype.kind not in "biuf":
        raise ValueError(f"{name} is not one number")
    return array.read().item()


def specs_in(file: Path) -> str:
    """The text that says which spaces the episode was recorded with, if it has one that is not too long to parse."""
    with open_episode(file) as arrays:
        if "specs" not in arrays:
            return ""
        text = arrays["specs"]()
        if text.shape or text.dtype.kind != "U":
            raise ValueError("specs is not one text")
        return text.read().item() if text.nbytes <= 4 * _MAX_SPECS_CHARACTERS else ""


def _header(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> LazyArray:
    # zipfile puts no bound on what one piece of any other method unpacks to.
    if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise ValueError(f"{member.filename} is not packed as numpy.savez or numpy.savez_compressed would pack it")
    with archive.open(member) as stream:
        head = io.BytesIO(stream.read(_MAX_HEADER_BYTES))
    read_header = npy.read_array_header_1_0 if npy.read_magic(head) == (1, 0) else npy.read_array_header_2_0
    shape, is_fortran, dtype = read_header(head)

    def read() -> np.ndarray:
        with archive.open(member) as stream:  # Reading up to the last byte checks the checksum.
            values = np.frombuffer(stream.read(member.file_size), dtype, offset=head.tell())
        return values.reshape(shape, order="F" if is_fortran else "C")

    array = LazyArray(shape, dtype, read)
    if dtype.hasobject:
        raise ValueError(f"{member.filename} holds pickled objects. Save each entry as its own array of numbers")
    if min(shape, default=0) < 0 or head.tell() + array.nbytes != member.file_size:
        raise ValueError(f"{member.filename} claims the shape {shape}, but has {member.file_size:,} bytes")
    return array
