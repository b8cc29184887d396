"""Calibration samples, read one at a time so that memory does not grow with their number."""

import math
import os
import zipfile
import zlib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from qnnconv.errors import QnnconvError
from qnnconv.graph import Array
from qnnconv.samples.arrays import Arrays, Port, Sample, fit_inputs, read_arrays
from qnnconv.samples.input_lists import ListedSample, is_input_list, read_input_list


class LazySamples(Sequence[Sample]):
    """Each sample is made when it is read."""

    def __init__(self, count: int, make: Callable[[int], Sample]) -> None:
        self._count, self._make = count, make

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int) -> Sample:  # type: ignore[override]
        return self._make(range(self._count)[index])


class Calibration(LazySamples):
    def __init__(self, source: "Arrays | Sequence[Mapping[str, Array]]", ports: Sequence[Port]) -> None:
        self._ports = ports
        self._label = str(source) if isinstance(source, str | os.PathLike) else "the calibration data"
        self._given = _open(source, ports)
        if not self._given:
            raise QnnconvError(f"{self._label} holds no samples")
        super().__init__(len(self._given), self._fitted)

    def _fitted(self, index: int) -> Sample:
        given = self._given[index]
        names = {port.name for port in self._ports}
        if names <= given.keys():  # a cut graph and --constant leave some inputs unused
            given = {port.name: _with_batch(given[port.name], port) for port in self._ports}
        try:
            sample = fit_inputs(self._ports, given)
        except QnnconvError as error:
            raise QnnconvError(f"in sample {index + 1} of {self._label}, {error}") from None
        if bad := [name for name, array in sample.items() if array.dtype.kind == "f" and np.isnan(array).any()]:
            raise QnnconvError(f"in sample {index + 1} of {self._label}, {bad[0]!r} holds NaN")
        return sample


def _with_batch(array: Array, port: Port) -> Array:
    """Samples are often stacked along the model's own batch axis."""
    return array[None] if (1, *array.shape) == port.shape else array


def _open(source: "Arrays | Sequence[Mapping[str, Array]]", ports: Sequence[Port]) -> LazySamples:
    if isinstance(source, Mapping):
        stacked = read_arrays(source)
        count = _common_length({name: array.shape for name, array in stacked.items()}, ports, "the calibration data")
        return LazySamples(count, lambda index: {name: np.asarray(array[index]) for name, array in stacked.items()})
    if not isinstance(source, str | os.PathLike):
        return LazySamples(len(source), lambda index: read_arrays(source[index]))
    path = Path(source)
    if path.is_dir():
        files = sorted(file for file in path.iterdir() if file.suffix.lower() == ".npz")
        return LazySamples(len(files), lambda index: read_arrays(files[index]))
    if is_input_list(path):
        lines = read_input_list(path)
        return LazySamples(len(lines), lambda index: _raw_sample(lines[index], ports, path))
    archive = _StackedArchive(path)
    return LazySamples(_common_length(archive.shapes, ports, str(path)), archive.read)


def _common_length(shapes: Mapping[str, tuple[int, ...]], ports: Sequence[Port], label: str) -> int:
    lengths = {shapes[port.name][:1] for port in ports if port.name in shapes} or {s[:1] for s in shapes.values()}
    if len(lengths) != 1 or () in lengths:
        found = ", ".join(f"{name!r} {list(shape)}" for name, shape in shapes.items())
        raise QnnconvError(f"{label} needs equally many samples along the first axis of each array, but has {found}")
    return lengths.pop()[0]


class _StackedArchive:
    """An .npz whose arrays have samples along their first axis. numpy can only load those whole."""

    def __init__(self, path: Path) -> None:
        self._path, self.shapes = path, dict[str, tuple[int, ...]]()
        self._members: dict[str, tuple[zipfile.ZipExtFile, int, np.dtype]] = {}
        try:
            with zipfile.ZipFile(path) as archive:  # its open members outlive it
                for entry in archive.namelist():
                    self._add(entry.removesuffix(".npy"), archive.open(entry))
        except (ValueError, zipfile.BadZipFile, zlib.error) as error:
            raise QnnconvError(f"{path} is not an .npz file of plain arrays in C order ({error})") from None

    def _add(self, name: str, member: Any) -> None:
        member.MAX_SEEK_READ = 2**18  # seeking reads what it passes, by default 16 MB at a time
        is_first_version = np.lib.format.read_magic(member) == (1, 0)
        read_header = np.lib.format.read_array_header_1_0 if is_first_version else np.lib.format.read_array_header_2_0
        self.shapes[name], is_fortran, dtype = read_header(member)
        if is_fortran or dtype.hasobject:
            raise ValueError(f"{name!r} holds Python objects" if dtype.hasobject else f"{name!r} is in Fortran order")
        self._members[name] = member, member.tell(), dtype

    def read(self, index: int) -> Sample:
        sample = {}
        for name, (member, start, dtype) in self._members.items():
            shape = self.shapes[name][1:]
            size = math.prod(shape) * dtype.itemsize
            try:
                member.seek(start + index * size)
                sample[name] = np.frombuffer(member.read(size), dtype).reshape(shape)
            except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
                raise QnnconvError(f"{self._path} is damaged: {error}") from None
        return sample


def _raw_sample(line: ListedSample, ports: Sequence[Port], source: Path) -> Sample:
    by_name = {port.name: port for port in ports}
    names = [name or port.name for (name, _), port in zip(line, ports)]
    if len(line) != len(ports) or set(names) != by_name.keys():
        given = [name or file.name for name, file in line]
        raise QnnconvError(f"each line of {source} needs a file for each of {list(by_name)}, but one has {given}")
    return {name: _raw_array(file, by_name[name], source) for name, (_, file) in zip(names, line)}


def _raw_array(file: Path, port: Port, source: Path) -> Array:
    """In the input's own type or, as Qualcomm's tools take it by default, in float32."""
    if not file.is_file():
        raise QnnconvError(f"{source} names {file}, which does not exist")
    count, size = math.prod(port.shape), file.stat().st_size
    if size not in (count * 4, count * port.dtype.itemsize):
        raise QnnconvError(f"{file} has {size} bytes, but input {port} takes {count * port.dtype.itemsize}")
    if size == count * 4:
        floats = np.fromfile(file, np.float32).reshape(port.shape)
        # Read as floats, int32 values are subnormal or NaN, never whole.
        if port.dtype.kind == "f" or (floats == np.rint(floats)).all():
            return floats.astype(port.dtype)
    narrowed = size != count * port.dtype.itemsize
    return np.fromfile(file, np.int32 if narrowed else port.dtype).reshape(port.shape).astype(port.dtype)
