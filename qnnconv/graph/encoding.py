"""Quantization encodings: how integer codes stand for real values, and how that survives constant folding."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

import numpy as np

from qnnconv.graph.types import Array, DType, Shape

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

    from qnnconv.graph.tensor import Tensor

Rounding: TypeAlias = Literal["even", "up", "away"]  # where a tie goes


def round_ties(x: Array, rounding: Rounding = "even") -> Array:
    nearest: Array = np.rint(x)
    if rounding == "even":
        return nearest
    with np.errstate(invalid="ignore"):
        return np.where(abs(x - nearest) == 0.5, x + (0.5 if rounding == "up" else np.copysign(0.5, x)), nearest)


@dataclass(frozen=True, eq=False)
class Encoding:
    """real = (code - zero_point) * scale

    `scale` is one number, or has the tensor's rank. Its length along each axis then divides the tensor's: 1 where
    it is shared, the full length for channels, and in between for blocks. `zero_point` is one number or alike.
    Only a constant's scale may be negative.
    """

    scale: Array
    zero_point: Array
    bits: int
    signed: bool

    def __post_init__(self) -> None:
        scale, zero_point = np.asarray(self.scale, np.float32), np.asarray(self.zero_point, np.int32)
        if zero_point.ndim and (zero_point == zero_point.flat[0]).all():
            zero_point = np.asarray(zero_point.flat[0])
        if zero_point.ndim:
            scale, zero_point = np.broadcast_arrays(scale, zero_point)
        for axis in range(scale.ndim):
            if all(not each.ndim or (each == each.take([0], axis)).all() for each in (scale, zero_point)):
                scale, zero_point = scale.take([0], axis), zero_point.take([0], axis) if zero_point.ndim else zero_point
        object.__setattr__(self, "scale", scale.reshape(()) if scale.size == 1 else scale)
        object.__setattr__(self, "zero_point", zero_point)

    @classmethod
    def covering(cls, low: float, high: float, bits: int) -> Encoding:
        """The finest unsigned encoding that holds zero exactly and reaches both ends."""
        low, high, steps = min(low, 0.0), max(high, 0.0), 2**bits - 1
        if high - low < 1e-30:
            return cls(np.asarray(1 / steps), np.asarray(0), bits, False)
        zero = min(max(round(-low / (high - low) * steps), int(low < 0)), steps - (high > 0))
        scale = max(-low / zero if zero else 0, high / (steps - zero) if zero < steps else 0)
        return cls(np.asarray(scale), np.asarray(zero), bits, False)

    @classmethod
    def symmetric(cls, largest: ArrayLike, bits: int) -> Encoding:
        """Signed, for magnitudes up to `largest`. The HTP takes no 16-bit weight above 0x7F7F."""
        scale = np.asarray(largest, np.float64) / (0x7F7F if bits == 16 else 2 ** (bits - 1) - 1)
        return cls(np.where(scale > 1e-30, scale, scale.max() if scale.max() > 1e-30 else 1), np.asarray(0), bits, True)

    @property
    def per_tensor(self) -> bool:
        return self.scale.ndim == 0

    @property
    def axes(self) -> tuple[int, ...]:
        """The axes along which it varies."""
        return tuple(axis for axis, count in enumerate(self.scale.shape) if count > 1)

    @property
    def codes(self) -> tuple[int, int]:
        """The lowest code and the highest."""
        lowest = -(2 ** (self.bits - 1)) if self.signed else 0
        return lowest, lowest + 2**self.bits - 1

    @property
    def limits(self) -> tuple[float, float]:
        """The lowest real value and the highest."""
        ends = np.asarray([(code - self.zero_point.astype(np.int64)) * self.scale for code in self.codes])
        return float(ends.min()), float(ends.max())

    @property
    def dtype(self) -> DType:
        """The narrowest type of whole bytes that holds the codes."""
        return np.dtype(f"{'i' if self.signed else 'u'}{1 if self.bits <= 8 else 2 if self.bits <= 16 else 4}")

    def with_sign(self, signed: bool) -> Encoding:
        """The same real values, in signed or unsigned codes."""
        shift = (self.signed - signed) * 2 ** (self.bits - 1)
        return replace(self, zero_point=self.zero_point + shift, signed=signed) if shift else self

    def scaled(self, factor: float) -> Encoding:
        """The same codes for values that are multiplied by a positive factor."""
        return replace(self, scale=self.scale * factor)

    def block_multiples(self, axis: int) -> tuple[Array, Array] | None:
        """A scale for each channel and a whole number for each block, if those give the blocks' scales (LPBQ)."""
        most, largest = 2 ** (8 - self.bits), self.scale.max(axis, keepdims=True)
        units, found = np.zeros_like(largest), np.zeros(largest.shape, bool)
        for top in range(most, 0, -1) if self.bits < 8 and self.scale.min() > 0 else ():
            ratios = self.scale * (top / largest)
            fits = ~found & (abs(ratios - np.rint(ratios)) < 1e-4 * ratios).all(axis, keepdims=True)
            units, found = np.where(fits, largest / top, units), found | fits
            if found.all():
                return units, np.rint(self.scale / units)
        return None

    def quantize(self, values: Array, rounding: Rounding = "even") -> Array:
        return self._rounded(values, rounding).astype(self.dtype)

    def dequantize(self, codes: Array) -> Array:
        scale, zero_point = self._spread(codes.shape)
        return np.asarray((codes.astype(np.float32) - zero_point) * scale, np.float32)

    def fake_quantize(self, values: Array, rounding: Rounding = "even") -> Array:
        """The nearest values that it holds."""
        return self.dequantize(self._rounded(values, rounding))

    def holds(self, values: Array) -> bool:
        """Whether all the values have a code, up to float32's error."""
        return bool(np.allclose(self.fake_quantize(values), values, rtol=1e-6, atol=0))

    def _rounded(self, values: Array, rounding: Rounding) -> Array:
        scale, zero_point = self._spread(values.shape)
        with np.errstate(over="ignore"):
            steps = round_ties(
                values.astype(np.float64 if self.bits > 16 else np.float32, copy=False) / scale, rounding
            )
        return np.asarray(np.clip(steps + zero_point, *self.codes))

    def _spread(self, shape: Shape) -> tuple[Array, Array]:
        return spread(self.scale, shape), spread(self.zero_point, shape).astype(np.float32)

    def _key(self) -> tuple[Any, ...]:
        return self.bits, self.signed, self.scale.shape, self.scale.tobytes(), self.zero_point.tobytes()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Encoding) and self._key() == other._key()

    def __hash__(self) -> int:
        return hash(self._key())


def spread(blocks: Array, shape: Shape) -> Array:
    """Repeat each block's number, so that the array broadcasts against `shape`."""
    for axis, (count, size) in enumerate(zip(blocks.shape, shape)):
        if 1 < count < size:
            blocks = blocks.repeat(size // count, axis)
    return blocks


def requantize(constant: Tensor, encoding: Encoding, rounding: Rounding | None = None) -> Tensor:
    """A constant of its own with the nearest values that `encoding` holds. Ties go by `--rounding`, unless told."""
    graph, rule = constant.graph, rounding or constant.graph.rounding
    unchanged = constant.encoding == encoding
    result = graph.lazy_constant(
        constant.shape,
        constant.dtype,
        lambda: constant.value if unchanged else encoding.fake_quantize(constant.value, rule),
    )
    result.encoding, result.origin = encoding, constant.origin
    return result


def carried_encoding(op: str, inputs: tuple[Tensor, ...], params: dict[str, Any]) -> Encoding | None:
    """The encoding that still fits a quantized constant once `op` is folded into it."""
    if op in ("FakeQuantize", "DequantizeLinear"):
        return params["encoding"]
    if not any(x.encoding for x in inputs):
        return None
    if op == "Concat":
        return _joined(inputs, params["axis"])
    if op == "Mul":
        weights, factor = sorted(inputs, key=lambda x: (x.size, x.encoding is not None), reverse=True)
        return _multiplied(weights, factor)
    x = inputs[0]
    if x.encoding is None:
        return None
    if op == "Cast":
        return x.encoding if params["dtype"].kind == "f" else None
    if op == "Pad" and (params.get("pad_constant_value") or x.encoding.limits[0] > 0 or x.encoding.limits[1] < 0):
        return None
    if op not in ("Reshape", "Transpose", "Slice", "Gather", "Pad", "Tile", "SpaceToDepth", "DepthToSpace"):
        return None
    return x.encoding if x.encoding.per_tensor else _rearranged(x.encoding, lambda a: _moved(a, op, inputs, params))


def _rearranged(encoding: Encoding, move: Callable[[Array], Array | None]) -> Encoding | None:
    scale = move(encoding.scale)
    zero_point = move(encoding.zero_point) if encoding.zero_point.ndim else encoding.zero_point
    return None if scale is None or zero_point is None else replace(encoding, scale=scale, zero_point=zero_point)


def _moved(blocks: Array, op: str, inputs: tuple[Tensor, ...], params: dict[str, Any]) -> Array | None:
    """Where a movement op puts the scales."""
    shape = inputs[0].shape
    varying = [(axis, shape[axis] // count) for axis, count in enumerate(blocks.shape) if count > 1]
    match op:
        case "Reshape":
            return _reshaped(blocks, shape, params["shape"])
        case "Transpose":
            return blocks.transpose(params["perm"])
        case "Tile":
            return np.tile(blocks, [n if count > 1 else 1 for n, count in zip(params["multiples"], blocks.shape)])
        case "Slice":
            for axis, block in varying:
                blocks = _picked(blocks, axis, np.arange(*params["ranges"][axis]) // block)
        case "Pad":
            for axis, block in varying:
                places = np.pad(np.arange(shape[axis]), params["pad_amount"][axis], "edge")
                blocks = _picked(blocks, axis, places // block)
        case "Gather":
            axis, indices = params["axis"], inputs[1]
            if blocks.shape[axis] == 1:
                return blocks.take(np.zeros((1,) * indices.rank, int), axis)
            return blocks.take(indices.value // (shape[axis] // blocks.shape[axis]), axis)
        case _ if varying != [(0, 1)]:
            return None
    return blocks


def _picked(blocks: Array, axis: int, owners: Array) -> Array:
    """`owners` gives each new place's old block. The new blocks are as long as its runs allow."""
    length = int(np.gcd.reduce([len(owners), *(np.flatnonzero(np.diff(owners)) + 1)]))
    return blocks.take(owners[::length], axis)


def _reshaped(blocks: Array, old: Shape, new: Shape) -> Array | None:
    counts = [1] * len(new)
    for before, after in _matching_axes(old, new):
        if not (varying := [axis for axis in before if blocks.shape[axis] > 1]):
            continue
        for axis in range(before.start, varying[-1]):
            blocks = blocks.repeat(old[axis] // blocks.shape[axis], axis)
        left = math.prod(blocks.shape[before.start : before.stop])
        for axis in after:
            counts[axis] = min(left, new[axis])
            if max(left, new[axis]) % counts[axis]:
                return None
            left //= counts[axis]
    return blocks.reshape(counts)


def _matching_axes(old: Shape, new: Shape) -> Iterator[tuple[range, range]]:
    """The shortest runs of axes, in the two shapes, that hold equally many elements."""
    i = j = 0
    while i < len(old) and j < len(new):
        stop_i, stop_j = i + 1, j + 1
        while (have := math.prod(old[i:stop_i])) != (want := math.prod(new[j:stop_j])):
            stop_i, stop_j = stop_i + (have < want), stop_j + (have > want)
        yield range(i, stop_i), range(j, stop_j)
        i, j = stop_i, stop_j


def _joined(parts: tuple[Tensor, ...], axis: int) -> Encoding | None:
    first = next(part.encoding for part in parts if part.encoding)
    if any(part.encoding is None and part.value.any() for part in parts):
        return None
    for_zeros = _rearranged(first, lambda a: a.take([0], axis)) if axis in first.axes else first
    encodings = [part.encoding or for_zeros or first for part in parts]
    if all(each == first for each in encodings) and axis not in first.axes:
        return first
    if any((each.bits, each.signed) != (first.bits, first.signed) for each in encodings):
        return None
    shapes = [each.scale.shape or (1,) * parts[0].rank for each in encodings]
    counts = np.lcm.reduce(shapes).tolist()
    several = any(shape[axis] > 1 for shape in shapes)
    block = math.gcd(*(part.shape[axis] // shape[axis] for part, shape in zip(parts, shapes))) if several else 1

    def join(arrays: list[Array]) -> Array:
        sizes = [(*counts[:axis], part.shape[axis] // block, *counts[axis + 1 :]) for part in parts]
        return np.concatenate([np.broadcast_to(spread(a, size), size) for a, size in zip(arrays, sizes)], axis)

    scale, zero_point = join([each.scale for each in encodings]), join([each.zero_point for each in encodings])
    return replace(first, scale=scale, zero_point=zero_point)


def _multiplied(weights: Tensor, factor: Tensor) -> Encoding | None:
    encoding = weights.encoding
    if encoding is None or factor.size > max(weights.shape, default=1):
        return None
    values = factor.value if factor.scalar is None else np.asarray(factor.scalar)
    varying = [axis for axis, size in enumerate(values.shape) if size > 1]
    if not np.isfinite(values).all() or any(values.shape[axis] != weights.shape[axis] for axis in varying):
        return None
    if encoding.axes and any(encoding.scale.shape[axis] != values.shape[axis] for axis in varying):
        return None  # it would take a scale for every weight
    zero_point = encoding.zero_point
    if (values < 0).any():
        mirrored = 2 * zero_point - encoding.quantize(weights.value).astype(np.int32) if not zero_point.ndim else None
        if mirrored is None or mirrored.min() < encoding.codes[0] or mirrored.max() > encoding.codes[1]:
            zero_point = np.where(values < 0, sum(encoding.codes) - zero_point, zero_point)
    scale = encoding.scale * np.where(values == 0, 1, abs(values))
    return replace(encoding, scale=scale, zero_point=zero_point) if abs(scale).min() > 1e-30 else None
