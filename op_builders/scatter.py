"""Writing by indices. Every form becomes writes to the rows of a matrix."""

import math

import numpy as np

from op_builders.gather import from_start
from op_builders.gather_nd import row_numbers
from qnnconv.frontend.builder import OpBuilder, register
from qnnconv.graph import Array, Tensor
from qnnconv.graph import functions as fn
from qnnconv.graph.integers import EXACT_IN_FLOAT32, floor_divide, floor_mod
from qnnconv.graph.ops.definition import require, resized
from qnnconv.graph.ops.indexing import SCATTER_ADD, SCATTER_MUL, SCATTER_SET
from qnnconv.graph.types import INT32, INT64

_NATIVE = {"none": SCATTER_SET, "add": SCATTER_ADD, "mul": SCATTER_MUL}


def scatter(x: Tensor, axes: int, rows: Tensor, updates: Tensor, reduction: str = "none") -> Tensor:
    """`rows` numbers the places in the first `axes` axes of `x`. Of several writes to one place, the last stays."""
    require(reduction in (*_NATIVE, "max", "min", "mean"), f"{reduction!r} is no reduction that ONNX defines")
    if not updates.size:
        return x
    if reduction == "mean":
        ones = fn.broadcast_to(x.graph.constant(1, INT32), x.shape[:axes] + (1,) * (x.rank - axes))
        counts = scatter(ones, axes, rows, fn.full(ones, rows.shape, 1), "add")
        if x.is_float:
            return scatter(x, axes, rows, updates, "add") / counts.cast(x.dtype)
        return floor_divide(scatter(x.cast(INT32), axes, rows, updates.cast(INT32), "add"), counts).cast(x.dtype)
    if reduction == "none" and rows.is_constant and (box := _box(rows.value.ravel(), x.shape[:axes])) is not None:
        return _write_box(x, box, updates.reshape((*map(len, box), *x.shape[axes:])))
    table = x.reshape((math.prod(x.shape[:axes]), -1))
    rows, updates = rows.reshape((rows.size, 1)), updates.reshape((rows.size, table.shape[1]))
    if reduction not in _NATIVE:
        rows, updates = _running_extremes(table, rows, updates, reduction.title())
    return table.apply("ScatterRows", rows, updates, reduction=_NATIVE.get(reduction, SCATTER_SET)).reshape(x.shape)


def _box(rows: Array, sizes: tuple[int, ...]) -> list[range] | None:
    """The slice that the rows run through, if they do: exporters write `x[a:b, c:d] = y` as a scatter."""
    box = [range(first, last + 1) for first, last in np.unravel_index(rows[[0, -1]], sizes)] if sizes else []
    if not box or math.prod(map(len, box)) != rows.size:
        return None
    return box if np.array_equal(np.ravel_multi_index(np.ix_(*box), sizes).ravel(), rows) else None


def _write_box(x: Tensor, box: list[range], updates: Tensor, axis: int = 0) -> Tensor:
    if axis == len(box):
        return updates
    before, inside, after = fn.split(x, axis, [box[axis].start, len(box[axis]), x.shape[axis] - box[axis].stop])
    return fn.concat([before, _write_box(inside, box, updates, axis + 1), after], axis)


def _running_extremes(table: Tensor, rows: Tensor, updates: Tensor, op: str) -> tuple[Tensor, Tensor]:
    """The writes sorted by row, each combined with the row's value and all earlier writes to it."""
    require(table.shape[0] <= EXACT_IN_FLOAT32, f"it can pick among at most {EXACT_IN_FLOAT32:,} places")
    order = rows.reshape((rows.size,)).apply("TopK", k=rows.size)
    rows, updates = fn.take(rows, order, 0), fn.take(updates, order, 0)
    for reach in (1 << step for step in range((rows.size - 1).bit_length())):
        same_row = fn.slice_axis(rows, 0, reach, None).apply("Equal", fn.slice_axis(rows, 0, 0, -reach))
        first, later = fn.split(updates, 0, [reach, rows.size - reach])
        combined = fn.where(same_row, later.apply(op, fn.slice_axis(updates, 0, 0, -reach)), later)
        updates = fn.concat([first, combined], 0)
    return rows, updates.apply(op, fn.take(table, rows.reshape((rows.size,)), 0))


def scatter_elements(x: Tensor, indices: Tensor, updates: Tensor, axis: int, reduction: str = "none") -> Tensor:
    """The indices are in range and not negative."""
    rows = indices.cast(INT64) * math.prod(x.shape[axis + 1 :])
    if indices.size:
        others = np.ix_(*map(np.arange, resized(indices.shape, axis, 1)))
        rows = rows + np.ravel_multi_index(others, x.shape)
    return scatter(x, x.rank, rows, updates, reduction)


@register("ScatterND")
class ScatterNDBuilder(OpBuilder):
    def build(self, x: Tensor, indices: Tensor, updates: Tensor, *, reduction: str = "none") -> Tensor:
        axes = indices.shape[-1]
        fits = axes <= x.rank and updates.shape == indices.shape[:-1] + x.shape[axes:]
        self.require(fits, f"updates {list(updates.shape)} do not fit indices {list(indices.shape)} of {list(x.shape)}")
        return scatter(x, axes, row_numbers(indices, x.shape[:axes]), updates, reduction)


@register("ScatterElements", "Scatter")
class ScatterElementsBuilder(OpBuilder):
    def build(self, x: Tensor, indices: Tensor, updates: Tensor, *, axis: int = 0, reduction: str = "none") -> Tensor:
        axis = fn.axis_of(x, axis)
        self.require(indices.shape == updates.shape, "its indices and updates differ in shape")
        return scatter_elements(x, from_start(indices, x.shape[axis]), updates, axis, reduction)


@register("TensorScatter")
class TensorScatterBuilder(OpBuilder):
    def build(
        self, cache: Tensor, update: Tensor, starts: Tensor | None = None, *, axis: int = -2, mode: str = "linear"
    ) -> Tensor:
        axis = fn.axis_of(cache, axis)
        batch, length = cache.shape[0], cache.shape[axis]
        starts = self.model.constant([0] * batch, INT64) if starts is None else starts
        places = starts.reshape((batch, 1, 1)) + np.arange(update.shape[axis])
        places = floor_mod(places, length) if mode == "circular" else places
        sequences = np.arange(math.prod(cache.shape[:axis])).reshape(batch, -1, 1)
        return scatter(cache, axis + 1, places + sequences * length, update)
