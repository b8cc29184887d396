"""An .npz file whose arrays are read one row at a time. NumPy can only load them whole."""

import contextlib
import functools
import math
import tokenize
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from qnnconv.errors import QnnconvError
from qnnconv.graph import Array


class Archive(Mapping[str, "StoredArray"]):
    """An array that is not asked for is never read, so it may hold anything."""

    def __init__(self, path: Path) -> None:
        self._path = path
        with _reading(path):
            self._file = zipfile.ZipFile(path)
        self._entries = {entry.removesuffix(".npy"): entry for entry in self._file.namelist() if entry.endswith(".npy")}

    def __len__(self) -> int:
        return len(self._entries)

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __getitem__(self, name: str) -> "StoredArray":
        with _reading(self._path):
            return StoredArray(self._path, name, self._file.open(self._entries[name]))


class StoredArray:
    def __init__(self, path: Path, name: str, member: Any) -> None:
        member.MAX_SEEK_READ = 2**18  # seeking reads what it passes, by default 16 MB at a time
        is_first_version = np.lib.format.read_magic(member) == (1, 0)
        read_header = np.lib.format.read_array_header_1_0 if is_first_version else np.lib.format.read_array_header_2_0
        self.shape, self._is_fortran, self.dtype = read_header(member)
        if self.dtype.hasobject:
            raise ValueError(f"{name!r} holds Python objects")
        self._path = path
        self._member = member
        self._start = member.tell()

    def __getitem__(self, row: Any) -> Array:
        """One index along the first axis, or `...` for the whole."""
        if row is ... or self._is_fortran:  # in which each row is spread over the whole array
            return self._whole[row]
        return self._read(row, self.shape[1:])

    @functools.cached_property
    def _whole(self) -> Array:
        return self._read(0, self.shape)

    def _read(self, index: int, shape: tuple[int, ...]) -> Array:
        size = math.prod(shape) * self.dtype.itemsize
        with _reading(self._path):
            self._member.seek(self._start + index * size)
            values = np.frombuffer(self._member.read(size), self.dtype)
            return values.reshape(shape, order="F" if self._is_fortran else "C")


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (
        ValueError,
        EOFError,
        OverflowError,
        RuntimeError,
        tokenize.TokenError,
        zipfile.BadZipFile,
        zlib.error,
    ) as e:
        cure = "Write it with numpy.savez(file, NAME=array)"
        raise QnnconvError(f"{path} is not an .npz file of plain arrays ({e}). {cure}") from None
