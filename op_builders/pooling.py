"""Pools. Each is separable, so what the HTP's 2-D pools cannot do is done one axis at a time."""

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from op_builders.norms import scaled_to_peak
from op_builders.windows import Window
from qnnconv.frontend.builder import OpBuilder, register
from qnnconv.graph import Array, Tensor
from qnnconv.graph import functions as fn
from qnnconv.graph.ops.definition import require, resized
from qnnconv.graph.ops.indexing import SCATTER_SET


class Sweep(NamedTuple):
    """A pool's window along one axis of `size` pixels."""

    size: int
    taps: int
    step: int
    gap: int
    before: int
    after: int
    ceil_mode: int

    @property
    def places(self) -> Array:
        """The pixel under each tap at each stop, [stops, taps]. Those of the padding are out of range."""
        room = self.before + self.size + self.after - (self.taps - 1) * self.gap - 1
        stops = room // self.step + 1
        if self.ceil_mode:  # but no window starts beyond the last pixel
            stops = math.ceil(room / self.step) + 1
            stops -= (stops - 1) * self.step >= self.before + self.size
        require(stops > 0, f"its window is larger than the padded input, of {self.size} pixels")
        return np.arange(stops)[:, None] * self.step + np.arange(self.taps) * self.gap - self.before

    @property
    def inside(self) -> Array:
        return (self.places >= 0) & (self.places < self.size)

    @property
    def nearest_places(self) -> Array:
        """With each tap in the padding moved to the nearest tap that is not."""
        places, inside = self.places, self.inside
        require(inside.any(1).all(), "one of its windows holds nothing but padding")
        first = np.where(inside, places, self.size).min(1, keepdims=True)
        return np.clip(places, first, np.where(inside, places, 0).max(1, keepdims=True))

    @property
    def pads(self) -> tuple[int, int]:
        """With what ceil_mode adds."""
        return self.before, max(self.after, int(self.places[-1, -1]) + 1 - self.size)


def lp_norm(x: Tensor, axes: Iterable[int], p: float) -> Tensor:
    axes = list(axes)
    scaled, peak = scaled_to_peak(x, axes)
    mean = fn.reduce("ReduceMean", scaled.apply("Abs").apply("Pow", p), axes)
    return mean.apply("Pow", 1 / p) * math.prod(x.shape[axis] for axis in axes) ** (1 / p) * peak


class PoolBuilder(OpBuilder):
    def sweeps(self, x: Tensor, ceil_mode: int = 0, **attributes: Any) -> list[Sweep]:
        window = Window.from_onnx(x.shape[2:], **attributes)
        axes = zip(x.shape[2:], window.size, window.stride, window.dilation, window.pads)
        return [Sweep(size, taps, step, gap, *pads, ceil_mode) for size, taps, step, gap, pads in axes]

    def pool(self, x: Tensor, sweeps: Sequence[Sweep], op: str = "", **params: Any) -> Tensor:
        """By the HTP's `op` where it can, else by `combine`."""
        pixels = self.model.channels_last(x)
        native = [bool(op) and sweep.gap == 1 and max(sweep.pads) < sweep.taps for sweep in sweeps]

        def pool_natively(image: Tensor, down: Sweep, across: Sweep) -> Tensor:
            window = {"filter_size": (down.taps, across.taps), "stride": (down.step, across.step)}
            return image.apply(op, **window, pad_amount=(down.pads, across.pads), **params)

        if native == [True, True]:
            return self.model.channels_first(pool_natively(pixels, *sweeps))
        for axis, sweep in enumerate(sweeps, 1):
            image = pixels.reshape((math.prod(pixels.shape[:axis]), sweep.size, -1, pixels.shape[-1]))
            if not native[axis - 1]:
                y = self.combine(fn.take(image, self.model.constant(sweep.nearest_places), 1), sweep)
            elif axis == len(sweeps):
                rows = pixels.reshape((x.shape[0], -1, *pixels.shape[-2:]))
                y = pool_natively(rows, Sweep(rows.shape[1], 1, 1, 1, 0, 0, 0), sweep)
            else:
                y = pool_natively(image, sweep, Sweep(image.shape[2], 1, 1, 1, 0, 0, 0))
            pixels = y.reshape(resized(pixels.shape, axis, len(sweep.places)))
        return self.model.channels_first(pixels)

    def combine(self, windows: Tensor, sweep: Sweep) -> Tensor:
        """Reduce the taps of [before, stops, taps, after, channels]."""
        raise NotImplementedError


@register("MaxPool")
class MaxPoolBuilder(PoolBuilder):
    def build(self, x: Tensor, *, storage_order: int = 0, **attributes: Any) -> Tensor | tuple[Tensor, Tensor]:
        sweeps = self.sweeps(x, **attributes)
        self.require(x.is_float or x.dtype.itemsize == 1, f"ONNX does not define it for {x.dtype}")
        y = self.pool(x if x.is_float else x.cast(np.float32), sweeps, "PoolMax2d").cast(x.dtype)
        return (y, self.indices(x, y, sweeps, storage_order)) if self.wants(1) else y

    def combine(self, windows: Tensor, sweep: Sweep) -> Tensor:
        return fn.reduce("ReduceMax", windows, [2])

    def indices(self, x: Tensor, y: Tensor, sweeps: Sequence[Sweep], column_major: int) -> Tensor:
        """Of the first maximum in each window, counted over the whole input."""
        area = math.prod(x.shape[2:])
        numbers = np.arange(area).reshape(x.shape[2:], order="F" if column_major else "C")
        found = self.model.constant(0, np.int64)
        for tap in itertools.product(*(sweep.nearest_places.T[::-1] for sweep in sweeps)):
            pixels, number = x, self.model.constant(numbers[np.ix_(*tap)])
            for axis, places in enumerate(tap, 2):
                pixels = fn.take(pixels, places.tolist(), axis)
            found = fn.where(pixels.apply("Equal", y), number, found)
        planes = np.arange(x.size // area).reshape(x.shape[:2] + (1,) * len(sweeps))
        return found + planes * area


@register("AveragePool")
class AveragePoolBuilder(PoolBuilder):
    def build(self, x: Tensor, *, count_include_pad: int = 0, **attributes: Any) -> Tensor:
        sweeps, self.counts_padding = self.sweeps(x, **attributes), bool(count_include_pad)
        y = self.pool(x, sweeps, "PoolAvg2d", count_pad_for_edges=self.counts_padding)
        for axis, sweep in enumerate(sweeps, 2):
            counted = (sweep.places < sweep.size + sweep.after).sum(1)
            if self.counts_padding and counted[-1] < sweep.taps:  # what ceil_mode adds never counts
                y = y * (sweep.taps / counted).reshape(-1, *(1,) * (x.rank - 1 - axis))
        return y

    def combine(self, windows: Tensor, sweep: Sweep) -> Tensor:
        shares = sweep.inside / (sweep.taps if self.counts_padding else sweep.inside.sum(1, keepdims=True))
        return fn.reduce("ReduceSum", windows * shares[..., None, None], [2])


@register("LpPool")
class LpPoolBuilder(PoolBuilder):
    def build(self, x: Tensor, *, p: float = 2, **attributes: Any) -> Tensor:
        self.p = p
        return self.pool(x, self.sweeps(x, **attributes))

    def combine(self, windows: Tensor, sweep: Sweep) -> Tensor:
        return lp_norm(windows * sweep.inside[..., None, None], [2], self.p)


@register("GlobalAveragePool", "GlobalMaxPool")
class GlobalPoolBuilder(OpBuilder):
    def build(self, x: Tensor) -> Tensor:
        return fn.reduce("ReduceMax" if self.node.op_type == "GlobalMaxPool" else "ReduceMean", x, range(2, x.rank))


@register("GlobalLpPool")
class GlobalLpPoolBuilder(OpBuilder):
    def build(self, x: Tensor, *, p: float = 2) -> Tensor:
        return lp_norm(x, range(2, x.rank), p)


@register("MaxUnpool")
class MaxUnpoolBuilder(OpBuilder):
    """The output's shape must be constant."""

    def build(self, x: Tensor, indices: Tensor, output_shape: Tensor | None = None, **attributes: Any) -> Tensor:
        window = Window.from_onnx(x.shape[2:], **attributes)
        axes = zip(x.shape[2:], window.size, window.stride, window.pads)
        shape = [*x.shape[:2], *((size - 1) * step + taps - sum(pads) for size, taps, step, pads in axes)]
        shape = shape if output_shape is None else self.ints(output_shape, "output shape")
        zeros = fn.full(x, (math.prod(shape), 1), 0)
        y = zeros.apply("ScatterRows", indices.reshape((-1, 1)), x.reshape((-1, 1)), reduction=SCATTER_SET)
        return y.reshape(shape)
