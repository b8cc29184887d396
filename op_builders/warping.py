"""Ops that read an image at computed positions."""

import math
from typing import Any

import numpy as np

from op_builders.sampling import STEPS, Taps, exact_positions, interpolate, sample, sum_to_steps, to_steps
from op_builders.windows import Window
from qnnconv.frontend.builder import OpBuilder, register
from qnnconv.graph import Tensor
from qnnconv.graph import functions as fn
from qnnconv.graph.ops.image import GRID_PADDINGS
from qnnconv.graph.ops.network import window_positions

MAX_COORDINATE = 8  # from here on, no tap is inside even the smallest image
# fp16 moves a point by up to 1/8192 of the image's side. From here on, that leaves a sharp image less than 30 dB.
MAX_FP16_SIDE = 256
MAX_SIDE = 8000  # pixels; beyond this, `to_steps` would overflow


@register("GridSample")
@register("GridSample", domain="com.microsoft")
class GridSampleBuilder(OpBuilder):
    """Floats only. On sides of over 256 pixels, a grid's formula is computed in fixed point as far as it allows."""

    def build(
        self, x: Tensor, grid: Tensor, *, mode: str = "linear", padding_mode: str = "zeros", align_corners: int = 0
    ) -> Tensor:
        mode = mode.removeprefix("bi")
        self.require(mode in ("nearest", "linear", "cubic"), f"mode {mode!r} is unknown")
        self.require(padding_mode in GRID_PADDINGS, f"padding_mode {padding_mode!r} is unknown")
        self.require(x.is_float, f"it is built for floats, not for {x.dtype}")
        fits = grid.rank == x.rank == grid.shape[-1] + 2 and grid.shape[0] == x.shape[0]
        self.require(fits, f"a grid of shape {list(grid.shape)} does not fit an input of {list(x.shape)}")
        pixels = self.model.channels_last(x)
        side = max(x.shape[2:])
        exact = exact_positions(grid, side / 2) if side > MAX_FP16_SIDE else None
        # The HTP's op has no cubic mode, breaks ties otherwise in nearest mode, and would round a constant grid.
        if x.rank == 4 and mode == "linear" and not grid.is_constant and exact is None:
            modes = {"padding_mode": GRID_PADDINGS.index(padding_mode), "align_corners": bool(align_corners)}
            return self.model.channels_first(pixels.apply("GridSample", grid, **modes))

        fits = grid.is_constant or exact is not None or side <= MAX_SIDE
        self.require(fits, f"in this mode, sides are limited to {MAX_SIDE} pixels")
        points = grid.reshape((x.shape[0], -1, x.rank - 2))
        if padding_mode == "reflection":
            points = points - (points * 0.25).apply("Round") * 4
        points = fn.clip(points, -MAX_COORDINATE, MAX_COORDINATE)

        def taps(axis: int, size: int) -> Taps:
            scale = (size - align_corners) / 2
            if exact is None:
                from_centre = to_steps(fn.take(points, self.model.constant(axis), 2), scale)
            else:
                along = exact.moved(lambda part: fn.take(part, [axis % part.shape[-1]], -1)).scaled(scale)
                from_centre = fn.broadcast_to(sum_to_steps(along), (*grid.shape[:-1], 1)).reshape(points.shape[:2])
            found = interpolate(from_centre + (size - 1) * STEPS // 2, mode, x.dtype)
            if padding_mode == "reflection":
                return found.reflected(size, align_corners)
            return found.clamped(size) if padding_mode == "border" else found.zero_outside(size)

        y = sample(pixels, [taps(axis, x.shape[-1 - axis]) for axis in reversed(range(x.rank - 2))])
        return self.model.channels_first(y.reshape((*grid.shape[:-1], -1)))


@register("AffineGrid")
class AffineGridBuilder(OpBuilder):
    """The size must be constant."""

    def build(self, theta: Tensor, size: Tensor, *, align_corners: int = 0) -> Tensor:
        batch, _, *sides = self.ints(size, "size")
        centres = [np.linspace(-1, 1, side) * (1 if align_corners else 1 - 1 / side) for side in sides]
        points = np.stack([*np.meshgrid(*centres, indexing="ij")[::-1], np.ones(sides)], -1)
        homogeneous = self.model.constant(points.reshape(-1, len(sides) + 1), theta.dtype)
        return fn.matmul(homogeneous, theta.transpose((0, 2, 1))).reshape((batch, *sides, len(sides)))


@register("DeformConv")
class DeformConvBuilder(OpBuilder):
    def build(
        self, x: Tensor, w: Tensor, offset: Tensor, bias: Tensor | None = None, mask: Tensor | None = None, *,
        group: int = 1, offset_group: int = 1, kernel_shape: Any = None, **attributes: Any,
    ) -> Tensor:  # fmt: skip
        (batch, channels, *image), rank = x.shape, x.rank - 2
        window = Window.from_onnx(tuple(image), w.shape[2:], **attributes)
        stops, taps = window_positions((1, *image, 1), *window), math.prod(window.size)
        fits = offset.shape[2:] == stops
        self.require(fits, f"offsets of shape {list(offset.shape)} do not fit {list(stops)} outputs")

        # Each offset group is an image of its own, and its points are [taps, *stops].
        images, at = batch * offset_group, np.indices((*window.size, *stops)).reshape(2, rank, -1)
        moves = offset.reshape((images, taps, rank, -1))
        axes = []
        for axis, (size, step, gap, (before, _)) in enumerate(zip(image, window.stride, window.dilation, window.pads)):
            unmoved = (at[0, axis] * gap + at[1, axis] * step - before) * STEPS
            position = to_steps(fn.slice_axis(moves, 2, axis, axis + 1).reshape((images, -1))) + unmoved
            axes.append(interpolate(position, "linear", x.dtype).zero_outside(size))
        read = sample(self.model.channels_last(x.reshape((images, -1, *image))), axes)
        read = read if mask is None else read * mask.reshape((images, -1, 1))

        columns = read.reshape((batch, offset_group, taps, -1, channels // offset_group)).transpose((0, 3, 1, 4, 2))
        filters = w.reshape((1, 1, w.shape[0], -1)).transpose((0, 1, 3, 2))
        y = fn.conv(columns.reshape((batch, -1, stops[-1], channels * taps)), filters, bias, group=group)
        return self.model.channels_first(y.reshape((batch, *stops, -1)))
