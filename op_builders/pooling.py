"""Pools. Each is separable, so what the HTP's 2-D pools cannot do is done one axis at a time."""

import functools
import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from op_builders.norms import scaled_to_peak
from op_builders.windows import Sweep, Window
from qnnconv.frontend.builder import OpBuilder, register
from qnnconv.graph import Tensor
from qnnconv.graph import functions as fn
from qnnconv.graph.errata import avoids
from qnnconv.graph.ops.definition import resized
from qnnconv.graph.ops.indexing import SCATTER_SET

# With other windows, or one row, the HTP's PoolAvg2d gives noise, crashes, or is far slower than a convolution.
SOUND_AVERAGE_POOLS = (
    Window((2, 2), (2, 2), ((0, 0), (0, 0)), (1, 1)),
    Window((3, 3), (1, 1), ((1, 1), (1, 1)), (1, 1)),
)
MAX_SLID_BLOCK = 7  # larger windows that do not overlap are averaged faster by a reduction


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

    def pool(self, x: Tensor, sweeps: Sequence[Sweep]) -> Tensor:
        pixels = self.model.channels_last(x)
        if len(sweeps) == 2 and all(map(self.slides, sweeps)):
            return self.model.channels_first(self.slide(pixels, _window(*sweeps)))
        for axis, sweep in enumerate(sweeps, 1):
            image = pixels.reshape((math.prod(pixels.shape[:axis]), sweep.size, -1, pixels.shape[-1]))
            if not self.slides(sweep):
                y = self.combine(fn.take(image, self.model.constant(sweep.nearest_places), 1), sweep)
            elif axis == len(sweeps):
                rows = pixels.reshape((x.shape[0], -1, *pixels.shape[-2:]))
                y = self.slide(rows, _window(Sweep(rows.shape[1]), sweep))
            else:
                y = self.slide(image, _window(sweep, Sweep(image.shape[2])))
            pixels = y.reshape(resized(pixels.shape, axis, len(sweep.places)))
        return self.model.channels_first(pixels)

    def slides(self, sweep: Sweep) -> bool:
        """Whether `slide` takes this axis. If not, its windows are gathered for `combine`."""
        return False

    def slide(self, pixels: Tensor, window: Window) -> Tensor:
        raise NotImplementedError

    def combine(self, windows: Tensor, sweep: Sweep) -> Tensor:
        """Reduce the taps of [before, stops, taps, after, channels]."""
        raise NotImplementedError


def _window(*sweeps: Sweep) -> Window:
    return Window(*zip(*((sweep.taps, sweep.step, sweep.pads, sweep.gap) for sweep in sweeps)))


def _native(op: str, pixels: Tensor, window: Window) -> Tensor:
    return pixels.apply(op, filter_size=window.size, stride=window.stride, pad_amount=window.pads)


@register("MaxPool")
class MaxPoolBuilder(PoolBuilder):
    def build(self, x: Tensor, *, storage_order: int = 0, **attributes: Any) -> Tensor | tuple[Tensor, Tensor]:
        sweeps = self.sweeps(x, **attributes)
        self.require(x.is_float or x.dtype.itemsize == 1, f"ONNX does not define it for {x.dtype}")
        floats = x if x.is_float else x.cast(np.float32)
        y = self.pool(floats, sweeps)
        return (y.cast(x.dtype), self.indices(floats, y, sweeps, storage_order)) if self.wants(1) else y.cast(x.dtype)

    def slides(self, sweep: Sweep) -> bool:
        return sweep.gap == 1 and max(sweep.pads) < sweep.taps

    def slide(self, pixels: Tensor, window: Window) -> Tensor:
        return _native("PoolMax2d", pixels, window)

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
            found = fn.where(y - pixels > 0, found, number)  # to older SDKs, -0 is not equal to 0
        planes = np.arange(x.size // area).reshape(x.shape[:2] + (1,) * len(sweeps))
        return found + planes * area


@register("AveragePool")
class AveragePoolBuilder(PoolBuilder):
    def build(self, x: Tensor, *, count_include_pad: int = 0, **attributes: Any) -> Tensor:
        sweeps = self.sweeps(x, **attributes)
        covers_all = all(len(sweep.places) == 1 and sweep.inside.sum() == sweep.size for sweep in sweeps)
        counts_more = count_include_pad and any(sweep.before or sweep.after or sweep.gap > 1 for sweep in sweeps)
        if covers_all and not counts_more:
            return self.call("GlobalAveragePool", x)
        if count_include_pad and max(sweep.gap for sweep in sweeps) > 1 and "pads" not in attributes:
            return self.pool(x, sweeps)  # ONNX's reference counts every tap here, though ONNX Runtime does not
        # `pool` divides by all taps. ONNX leaves out what ceil_mode adds, and by default the padding too.
        counted = [sweep.places < sweep.size + sweep.after if count_include_pad else sweep.inside for sweep in sweeps]
        shares = functools.reduce(np.multiply.outer, (taps.mean(1) for taps in counted))
        y = self.pool(x, sweeps)
        return y if shares.min() == 1 else y * (1 / np.where(shares, shares, 1))

    def slides(self, sweep: Sweep) -> bool:
        return sweep.step < sweep.taps or sweep.taps <= MAX_SLID_BLOCK

    def slide(self, pixels: Tensor, window: Window) -> Tensor:
        sound = window in SOUND_AVERAGE_POOLS and min(pixels.shape[1:3]) > 1
        if sound or (max(window.dilation) == 1 and not avoids(pixels.graph, "average_by_convolving")):
            return _native("PoolAvg2d", pixels, window)
        channels = pixels.shape[-1]
        filters = fn.full(pixels, (*window.size, 1, channels), 1 / math.prod(window.size))
        return window.convolve(pixels, filters, None, channels)

    def combine(self, windows: Tensor, sweep: Sweep) -> Tensor:
        return fn.reduce("ReduceMean", windows if sweep.inside.all() else windows * sweep.inside[..., None, None], [2])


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
