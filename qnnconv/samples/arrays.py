"""Named arrays that users give and get: .npz files, and fitting them to a model's inputs."""

import math
import os
import tokenize
import zipfile
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import IO, Any

import numpy as np

from qnnconv.errors import QnnconvError
from qnnconv.graph import Array, DType, Shape, Tensor
from qnnconv.graph.types import FLOAT16, FP16_MAX

Sample = dict[str, Array]  # a value for each input, or for each output
MAX_PORT_RANK = 5  # the HTP's limit; a binary flattens a port of a higher rank, and a scalar
Arrays = Mapping[str, Any] | Array | Iterable[Any] | str | os.PathLike[str]  # what `GivenSamples` reads


@dataclass(frozen=True)
class Port:
    """An input or output. If it is quantized, real = (code + offset) * scale."""

    name: str
    shape: Shape
    dtype: DType
    scale: float | None = None
    offset: int = 0

    @classmethod
    def of(cls, x: Tensor) -> "Port":
        scaling = (float(x.encoding.scale), -int(x.encoding.zero_point)) if x.encoding else (None, 0)
        return cls(str(x.name), x.shape, x.dtype, *scaling)

    def __str__(self) -> str:
        return f"{self.name!r} {self.dtype}{list(self.shape)}"


def map_array(path: str | os.PathLike[str]) -> Array:
    """An .npy file, whose values are read when they are used."""
    try:
        return np.lib.format.open_memmap(path, mode="r")
    except (ValueError, EOFError, tokenize.TokenError) as error:
        raise QnnconvError(f"{path} is not an .npy file of a plain array ({error})") from None


def write_arrays(file: IO[bytes], arrays: Mapping[str, Array]) -> None:
    # Not numpy.savez, which takes the names "file" and "allow_pickle" for its own arguments.
    with zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array, allow_pickle=False)


def fit_inputs(ports: Sequence[Port], given: Mapping[str, Array]) -> dict[str, Array]:
    """The arrays in the ports' order, shapes and types. Raises, showing both sides, if that would change them."""
    if {port.name for port in ports} != set(given):
        have = ", ".join(str(Port(name, array.shape, array.dtype)) for name, array in given.items())
        raise QnnconvError(f"the inputs needed are {', '.join(map(str, ports))}, but those given are {have or 'none'}")
    return {port.name: _fit(port, given[port.name]) for port in ports}


def fits_shape(shape: Shape, port: Port) -> bool:
    is_flattened = not 1 <= len(shape) <= MAX_PORT_RANK and math.prod(shape) == math.prod(port.shape)
    return shape == port.shape or is_flattened


def ends_of(samples: Iterable[Mapping[str, Array]]) -> dict[str, tuple[float, float]]:
    """The least and greatest finite value of each input that holds numbers."""
    seen: dict[str, list[float]] = {}
    for sample in samples:
        for name, array in sample.items():
            if array.dtype.kind in "fiu" and array.size:
                if not np.isfinite(ends := [float(array.min()), float(array.max())]).all():
                    finite = array[np.isfinite(array)]
                    ends = [float(finite.min()), float(finite.max())] if finite.size else []
                seen.setdefault(name, []).extend(ends)
    return {name: (min(ends), max(ends)) for name, ends in seen.items() if ends}


def require_within(limits: Mapping[str, tuple[float, float]], given: Mapping[str, Array]) -> None:
    """Raises if an input holds a finite value beyond its limits."""
    for name, ends in ends_of([{name: given[name] for name in limits}]).items():
        low, high = limits[name]
        if ends[0] < low or ends[1] > high:
            value, side, limit = (ends[1], "above", high) if ends[1] > high else (ends[0], "below", low)
            raise QnnconvError(
                f"input {name!r} holds {value:.6g}, and this binary misreads values {side} {limit:.6g}. Convert the "
                "model with --inputs or --input-range that cover it, or run it anyway with --no-range-check"
            )


def _fit(port: Port, array: Array) -> Array:
    same_kind = array.dtype.kind == port.dtype.kind or {array.dtype.kind, port.dtype.kind} == {"i", "u"}
    same_kind |= port.dtype.kind == "O" and array.dtype.kind in "SU"  # strings, for a part that stays on the CPU
    if not same_kind or not fits_shape(array.shape, port):
        raise QnnconvError(f"the input needed is {port}, but the one given is {array.dtype}{list(array.shape)}")
    if port.dtype.kind in "iu" and array.size:
        limits = np.iinfo(port.dtype if port.dtype.itemsize <= 4 else np.int32)
        if array.min() < limits.min or array.max() > limits.max:
            found = f"{array.min()} to {array.max()}"
            raise QnnconvError(f"input {port} holds {found}, but the HTP takes only {limits.min} to {limits.max}")
    if port.dtype == FLOAT16 != array.dtype and array.max(initial=0, where=np.isfinite(array)) > FP16_MAX:
        raise QnnconvError(f"input {port} holds values above {FP16_MAX:g}, which fp16 cannot hold")
    with np.errstate(over="ignore"):  # a mask of -1e9 becomes -inf
        return array.astype(port.dtype, copy=False).reshape(port.shape)
