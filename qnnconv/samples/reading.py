"""The one reader of the arrays that users give to `run`, `--inputs` and `--calibration`.

Samples are read one at a time, so that memory does not grow with their number.
"""

import os
import pickle
import tempfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from qnnconv.errors import QnnconvError
from qnnconv.files.staging import no_temporary_room
from qnnconv.samples.archives import Archive, StoredArray
from qnnconv.samples.arrays import Arrays, Port, Sample, fit_inputs, fits_shape, map_array
from qnnconv.samples.input_lists import is_input_list, read_input_list, read_raw_sample


class LazySamples(Sequence[Sample]):
    """Each sample is made when it is read."""

    def __init__(self, count: int, make: Callable[[int], Sample]) -> None:
        self._count, self._make = count, make

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int) -> Sample:  # type: ignore[override]
        return self._make(range(self._count)[index])


class GivenSamples(LazySamples):
    """In the ports' order, shapes and types. Arrays that no port takes are ignored.

    With `splits_batches`, the rows of a batch count as samples for a port whose own batch size is 1.
    """

    def __init__(
        self, source: Arrays, ports: Sequence[Port], label: str = "the input data", splits_batches: bool = True
    ) -> None:
        self._ports = ports
        self._splits_batches = splits_batches
        self.label = str(source) if _is_path(source) else label
        self._given = self._open(repeatable(source))
        if not self._given:
            raise QnnconvError(f"{self.label} holds no samples")
        super().__init__(len(self._given), self._fitted)

    def _fitted(self, index: int) -> Sample:
        try:
            given = self._given[index]
            batched = {
                p.name: given[p.name][None]
                for p in self._ports
                if p.name in given and _lacks_batch(given[p.name].shape, p)
            }
            return fit_inputs(self._ports, given | batched)
        except QnnconvError as error:
            if len(self) == 1:
                raise
            raise QnnconvError(f"in sample {index + 1} of {self.label}, {error}") from None

    def _open(self, source: Any) -> LazySamples:
        if _is_path(source) and Path(source).is_dir():
            source = sample_files(Path(source))
        elif _is_path(source) and is_input_list(path := Path(source)):
            lines = read_input_list(path)
            return LazySamples(len(lines), lambda index: read_raw_sample(lines[index], self._ports, path))
        if _is_path(source) or not isinstance(source, Sequence) or self._is_one_of_each(source):
            return self._rows(self._by_name(source))
        return LazySamples(len(source), lambda index: _row(self._by_name(source[index]), ...))

    def _is_one_of_each(self, series: Any) -> bool:
        """Whether it is a list with an array for each of several inputs, as opposed to a list of samples."""
        return len(self._ports) > 1 and isinstance(series, list | tuple) and any(map(_is_array, series))

    def _by_name(self, given: Any) -> dict[str, Any]:
        """Arrays without names are taken in the order of the ports."""
        names = [port.name for port in self._ports]
        if _is_path(given):
            given = map_array(given) if Path(given).suffix.lower() == ".npy" else Archive(Path(given))
        if not isinstance(given, Mapping):
            is_several = isinstance(given, list | tuple) and (len(names) > 1 or all(map(_is_array, given)))
            arrays = given if is_several else [given]
            if len(arrays) != len(names):
                raise QnnconvError(f"{self.label} needs an array for each of {names}, but has {len(arrays)}. Name them")
            given = dict(zip(names, arrays))
        try:
            arrays = {name: given[name] for name in (names if set(names) <= set(given) else given)}
            return {name: x if isinstance(x, StoredArray) else np.asarray(x) for name, x in arrays.items()}
        except ValueError as error:
            raise QnnconvError(f"{self.label} holds something that is not an array: {error}") from None

    def _rows(self, arrays: Mapping[str, Any]) -> LazySamples:
        """The arrays hold one sample, or several along their first axis."""
        shapes = [(arrays[port.name].shape, port) for port in self._ports if port.name in arrays]
        is_one = all(fits_shape(shape, port) or _lacks_batch(shape, port) for shape, port in shapes)
        is_stack = any(len(shape) > len(port.shape) for shape, port in shapes)
        is_batch = self._splits_batches and all(_lacks_batch(shape[1:], port) for shape, port in shapes)
        if is_one or len(shapes) < len(self._ports) or not (is_stack or is_batch):
            return LazySamples(1, lambda _: _row(arrays, ...))
        lengths = {shape[:1] for shape, _ in shapes}
        if len(lengths) != 1 or () in lengths:
            found = ", ".join(f"{port.name!r} {list(shape)} for {list(port.shape)}" for shape, port in shapes)
            raise QnnconvError(
                f"{self.label} needs equally many samples along each array's first axis, but has {found}"
            )
        return LazySamples(lengths.pop()[0], lambda index: _row(arrays, index))


def sample_files(folder: Path) -> list[Path]:
    """Its .npz files, or else its .npy files."""
    files = sorted(folder.iterdir())
    return [f for f in files if f.suffix.lower() == ".npz"] or [f for f in files if f.suffix.lower() == ".npy"]


def repeatable(source: Any) -> Any:
    """A generator can be read only once, so its samples are kept in a temporary file."""
    if not isinstance(source, Iterable) or isinstance(source, Mapping | Sequence) or _is_array(source):
        return source
    store = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
    ends = [0]
    for sample in source:
        record = memoryview(pickle.dumps(dict(sample) if isinstance(sample, Mapping) else sample))
        try:
            while record:
                record = record[store.write(record) :]
        except OSError as error:
            raise no_temporary_room(error) from None
        ends.append(store.tell())
    content = np.memmap(store, mode="r") if len(ends) > 1 else np.empty(0)
    store.close()  # the mapping outlives it
    return LazySamples(len(ends) - 1, lambda index: pickle.loads(content[ends[index] : ends[index + 1]].data))


def _row(arrays: Mapping[str, Any], index: Any) -> Sample:
    return {name: np.asarray(array[index]) for name, array in arrays.items()}


def _lacks_batch(shape: tuple[int, ...], port: Port) -> bool:
    return (1, *shape) == port.shape


def _is_path(source: object) -> bool:
    return isinstance(source, str | os.PathLike)


def _is_array(source: object) -> bool:
    return hasattr(source, "__array__")
