"""Pooling of regions of interest. Their positions are integers, as `sampling` explains."""

import numpy as np

from op_builders.sampling import STEPS, Taps, divide, exact_positions, interpolate, sample, sum_to_steps, to_steps
from qnnconv.frontend.builder import OpBuilder, register
from qnnconv.graph import Tensor
from qnnconv.graph import functions as fn


def _corners(boxes: Tensor, scale: float) -> list[Tensor]:
    """Left, top, right and bottom, in steps."""
    exact = exact_positions(boxes, scale)
    steps = to_steps(boxes, scale) if exact is None else sum_to_steps(exact.scaled(scale))
    return fn.split(fn.broadcast_to(steps, boxes.shape), 1, [1] * 4)


def _over_bins(down: Taps, across: Taps) -> list[Taps]:
    """The taps of each axis, repeated for all points of the grid that the two make."""
    grid = (down.places.shape[2], across.places.shape[2])

    def spread(taps: Taps, new_axis: int) -> Taps:
        wide = (fn.broadcast_to(fn.unsqueeze(x, [new_axis]), grid) for x in taps)
        return Taps(*(x.reshape((*x.shape[:2], -1)) for x in wide))

    return [spread(down, 3), spread(across, 2)]


@register("RoiAlign")
class RoiAlignBuilder(OpBuilder):
    """Mode max needs a sampling_ratio."""

    def build(
        self, x: Tensor, boxes: Tensor, images: Tensor, *, mode: str = "avg", output_height: int = 1,
        output_width: int = 1, sampling_ratio: int = 0, spatial_scale: float = 1,
        coordinate_transformation_mode: str = "",
    ) -> Tensor:  # fmt: skip
        self.require(mode == "avg" or (mode == "max" and sampling_ratio > 0), f"mode {mode!r} needs a sampling_ratio")
        centred = coordinate_transformation_mode == "half_pixel" if coordinate_transformation_mode else self.opset >= 16
        left, top, right, bottom = _corners(boxes, spatial_scale)
        (batch, channels, height, width), count = x.shape, boxes.shape[0]

        def samples(start: Tensor, end: Tensor, bins: int, size: int) -> tuple[Taps, Tensor]:
            """The taps of the samples along one axis, and each sample's share of each bin, [boxes, bins, samples]."""
            start, length = (start - STEPS // 2, end - start) if centred else (start, (end - start).apply("Max", STEPS))
            if sampling_ratio > 0:
                each = self.model.constant([[sampling_ratio]], np.int32)
                index = self.model.constant([range(bins * sampling_ratio)], np.int32)
            else:  # Samples are then over half a pixel apart, which bounds how many meet the image.
                each = ((length + (bins * STEPS - 1)) / (bins * STEPS)).apply("Max", 1)
                skipped = (-STEPS - start).apply("Max", 0) / (length / (each * bins) + 1).apply("Max", 1)
                index = (skipped - 1).apply("Max", 0) * (each > 1).cast(np.int32) + np.arange(max(bins, 2 * size + 8))
            half_gap, rest = divide(length, each * (2 * bins))
            position = start + half_gap * (2 * index + 1) + rest * (2 * index + 1) / (each * (2 * bins))
            near = (position >= -STEPS) & (position <= size * STEPS)
            near = near if sampling_ratio > 0 else near & (length > 0)
            places, weights = interpolate(position, "linear", x.dtype).clamped(size)
            in_bin = fn.unsqueeze(index / each, [1]).apply("Equal", np.arange(bins)[:, None])
            shares = in_bin.cast(x.dtype) / fn.unsqueeze(each.cast(x.dtype), [2])
            return Taps(places, weights * near.cast(x.dtype)), shares

        down, row_shares = samples(top, bottom, output_height, height)
        across, column_shares = samples(left, right, output_width, width)
        pixels = self.model.channels_last(x)
        if mode == "max":  # over the weighted corners of each sample, as ONNX has it
            y = sample(pixels, _over_bins(down, across), images, "ReduceMax")
            y = y.reshape((count, output_height, sampling_ratio, output_width, sampling_ratio, channels))
            return self.model.channels_first(fn.reduce("ReduceMax", y, [2, 4], keep=False))

        # The average is separable: one matrix product mixes rows, and another columns.
        down = Taps(down.places + images.cast(np.int32).reshape((-1, 1)) * height, down.weights)
        rows = fn.matmul(row_shares, _dense(down, batch * height)).reshape((-1, batch * height))
        strips = fn.matmul(rows, pixels.reshape((batch * height, -1))).reshape((count, output_height, width, channels))
        columns = fn.unsqueeze(fn.matmul(column_shares, _dense(across, width)), [1])
        return self.model.channels_first(fn.matmul(columns, strips))


def _dense(taps: Taps, size: int) -> Tensor:
    """Each sample's weight on every pixel of the axis, [boxes, samples, size]."""
    hit = fn.unsqueeze(taps.places, [3]).apply("Equal", np.arange(size)).cast(taps.weights.dtype)
    return fn.reduce("ReduceSum", hit * fn.unsqueeze(taps.weights, [3]), [0], keep=False)


@register("MaxRoiPool")
class MaxRoiPoolBuilder(OpBuilder):
    def build(self, x: Tensor, rois: Tensor, *, pooled_shape: list[int], spatial_scale: float = 1) -> Tensor:
        """A range's maximum is that of two overlapping runs of a power-of-two length, which a table holds."""
        images, boxes = fn.split(rois, 1, [1, 4])
        left, top, right, bottom = (
            (corner + fn.where(corner < 0, self.model.constant(-STEPS // 2, np.int32), STEPS // 2)) / STEPS
            for corner in _corners(boxes, spatial_scale)
        )
        table, axes = self.model.channels_last(x), []
        for axis, (first, last, bins) in enumerate(zip((top, left), (bottom, right), pooled_shape), 1):
            size, length = table.shape[axis], (last - first + 1).apply("Max", 1)
            start = fn.clip(first + length * np.arange(bins) / bins, 0, size)
            stop = fn.clip(first + (length * np.arange(1, bins + 1) + (bins - 1)) / bins, 0, size)
            runs, level, run = [table], fn.full(start, (), 0), fn.full(start, (), 1)
            for half in (2**power for power in range(size.bit_length() - 1)):
                shifted = fn.take(runs[-1], np.minimum(np.arange(size) + half, size - 1).tolist(), axis)
                runs.append(runs[-1].apply("Max", shifted))
                fits = (stop - start >= 2 * half).cast(np.int32)
                level, run = level + fits, run + fits * half
            table = fn.concat(runs, axis)
            ends = fn.concat([fn.unsqueeze(end, [0]) for end in (start, stop - run)], 0)
            filled = fn.broadcast_to((stop > start).cast(x.dtype), ends.shape)
            axes.append(Taps(fn.clip(ends, 0, size - 1) + level * size, filled))
        y = sample(table, _over_bins(*axes), images, "ReduceMax")
        return self.model.channels_first(y.reshape((rois.shape[0], *pooled_shape, -1)))
