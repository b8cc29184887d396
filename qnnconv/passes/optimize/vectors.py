"""Shapes that fill the tiles, for the ops that treat each value or each row alone.

Any shape with the same values in the same order will do for those, and the HTP takes up to a hundred times as long
for one with a long batch axis, narrow rows or few channels.
"""

import functools
import itertools
import math

import numpy as np

from qnnconv.graph import Kind, Shape, Tensor, Trait
from qnnconv.graph import functions as fn
from qnnconv.graph.rewrite import Rules
from qnnconv.passes.canonicalize.movement import spans
from qnnconv.passes.optimize.tiles import TILE_DEPTH, divisors, fullest_grid, tiles

TILES_PER_ROW = 2  # what it costs to bring a row of pixels into tiles and out again
MIN_SAVED_TILES = 64  # fewer do not pay for the Reshapes
MIN_GAIN = 3  # times fewer tiles
MAX_SPREAD_CONSTANT = 2**18  # values that a constant is broadcast to, so that it stops no axes from being joined
MAX_DEPTH = 512  # of a shape that is chosen freely
MAX_JOINED_ROW = 4096  # values that are reduced as one row
MIN_LINE = 2**13  # values; such lines come of flattening a matrix, as relative attention does to skew it
MAX_TERMS = 8  # slices that are added up one by one
_LAYERS = (Trait.PRODUCT, "GroupNorm", "PoolMax2d", "PoolAvg2d", "Upsample", "ResizeBilinear", "DepthToSpace")
_REACH = 8  # elementwise ops that are followed back to a layer

rules = Rules()


@rules("ReduceSum", "ReduceMean")
def sum_short_axes_by_convolving(y: Tensor) -> Tensor | None:
    """Reduce(x) over short last axes -> Conv1x1(Reshape(x), ones). Short axes before those are summed as slices."""
    (x,), axes = y.inputs, y.params["axes"]
    if not y.is_float or _is_tiled(x) or _cost(x.shape) < MIN_SAVED_TILES:
        return None
    first = next(axis for axis in range(x.rank + 1) if math.prod(x.shape[axis:]) <= MAX_DEPTH)
    outer = [axis for axis in axes if axis < first]
    terms, depth = math.prod(x.shape[axis] for axis in outer), math.prod(x.shape[first:])
    if (
        outer != list(range(len(outer)))
        or terms > MAX_TERMS
        or len(outer) == len(axes)
        or x.shape[axes[-1]] >= TILE_DEPTH
    ):
        return None
    shape = fullest_grid(x.size // depth // terms, depth)
    if not _gains(x.shape, (terms, *shape[1:])):
        return None
    reduce = np.sum if y.op == "ReduceSum" else np.mean
    identity = np.eye(depth).reshape(depth, *x.shape[first:])
    matrix = reduce(identity, tuple(1 + axis - first for axis in axes[len(outer) :])).reshape(1, 1, depth, -1)
    filters = x.graph.constant(matrix / (1 if y.op == "ReduceSum" else terms), x.dtype)
    parts = fn.split(x.reshape((terms, *shape[1:])), 0, [1] * terms)
    return functools.reduce(Tensor.__add__, (fn.conv(part, filters) for part in parts)).reshape(y.shape)


@rules(Kind.ELEMENTWISE)
def fill_tiles_elementwise(y: Tensor) -> Tensor | None:
    """f(a, b) -> Reshape(f(Reshape(a), Reshape(b))), if the operands are whole, single rows or single columns."""
    inputs = list(y.inputs)
    if y.is_a(Trait.CAST) or _cost(y.shape) < MIN_SAVED_TILES or any(_is_tiled(x) for x in inputs if x.size == y.size):
        return None
    if all(x.size in (1, y.size) or (x.is_constant and y.size <= MAX_SPREAD_CONSTANT) for x in inputs):
        if not _gains(y.shape, shape := _any_shape(y)):
            return None
        operands = [x.reshape(()) if x.size == 1 else fn.broadcast_to(x, y.shape).reshape(shape) for x in inputs]
        return y.with_inputs(*operands).reshape(y.shape)
    long = [axis for axis, size in enumerate(y.shape) if size > 1]
    runs = [list(run) for _, run in itertools.groupby(long, lambda axis: [x.shape[axis] > 1 for x in inputs])]
    first = runs[1][0] if len(runs) > 1 else 0
    depth = math.prod(y.shape[first:])
    if not (len(runs) == 2 or (len(runs) == 3 and depth <= MAX_DEPTH and y.is_float)):
        return None
    if not _gains(y.shape, shape := _rows_shape(y, depth)):
        return None
    operands = []
    for x in inputs:
        row = x.reshape((*(shape[:3] if math.prod(x.shape[:first]) > 1 else (1, 1, 1)), -1))
        operands.append(row if row.shape[3] in (1, depth) else _repeated(row, x.shape[first:], y.shape[first:]))
    return y.with_inputs(*operands).reshape(y.shape)


@rules(Kind.ROWWISE, Kind.REDUCTION)
def fill_tiles_by_rows(y: Tensor) -> Tensor | None:
    """f(x) -> Reshape(f(Reshape(x))), for an f along the last axes."""
    x, *vectors = y.inputs
    first = min(y.params.get("axes", [x.rank - 1]))
    depth = math.prod(x.shape[first:])
    is_suffix = y.is_a(Kind.ROWWISE) or y.size * depth == x.size
    if not is_suffix or _is_tiled(x) or (depth != x.shape[-1] and depth > MAX_JOINED_ROW) or y.op == "RmsNorm":
        return None
    if not _gains(x.shape, shape := _rows_shape(y, depth)):
        return None
    return y.with_inputs(x.reshape(shape), *vectors, **({"axes": (3,)} if "axes" in y.params else {})).reshape(y.shape)


@rules("Slice", "Pad")
def cut_along_the_last_axis(y: Tensor) -> Tensor | None:
    """f(x) -> Reshape(f(Reshape(x))), for a Slice or a Pad of one axis, joined with the short ones after it."""
    (x,) = y.inputs
    changed = [axis for axis in range(x.rank) if x.shape[axis] != y.shape[axis]]
    if len(changed) != 1 or not y.is_float or _is_tiled(x):
        return None
    (axis,) = changed
    inner = math.prod(x.shape[axis + 1 :])
    shape = fullest_grid(math.prod(x.shape[:axis]), x.shape[axis] * inner)
    if not (x.rank > axis + 1 and inner < TILE_DEPTH and _gains(x.shape, shape)):
        return None
    if y.op == "Pad":
        before, after = y.params["pad_amount"][axis]
        padded = fn.pad_axis(x.reshape(shape), 3, before * inner, after * inner, y.params["pad_constant_value"])
        return padded.reshape(y.shape)
    if any(span.step != 1 for span in spans(y)):
        return None
    return fn.slice_axis(x.reshape(shape), 3, spans(y)[axis].start * inner, spans(y)[axis].stop * inner).reshape(
        y.shape
    )


@rules("Slice", "Pad")
def cut_long_lines_by_rows(y: Tensor) -> Tensor | None:
    """f(x) -> Reshape(f(Reshape(x))), for a Slice or a Pad of very long lines, which loses or gains whole rows."""
    (x,) = y.inputs
    if not y.is_float or x.shape[:-1] != y.shape[:-1] or x.shape[-1] < MIN_LINE or x.is_constant:
        return None
    before = y.params["pad_amount"][-1][0] if y.op == "Pad" else -spans(y)[-1].start
    depth = max(each for each in divisors(math.gcd(x.shape[-1], y.shape[-1], before)) if each <= MAX_DEPTH)
    if depth < TILE_DEPTH or (y.op == "Slice" and any(span.step != 1 for span in spans(y))):
        return None
    rows = x.reshape((-1, x.shape[-1] // depth, 1, depth))
    margins = before // depth, (y.shape[-1] - x.shape[-1] - before) // depth
    return fn.pad_axis(rows, 1, *margins, y.params.get("pad_constant_value", 0)).reshape(y.shape)


def _repeated(rows: Tensor, have: Shape, wanted: Shape) -> Tensor:
    """Broadcasts within each row. A product with zeros and ones is exact, and far faster than a Tile of short rows."""
    picks = np.broadcast_to(np.eye(rows.shape[3]).reshape(-1, *have), (rows.shape[3], *wanted))
    return fn.conv(rows, rows.graph.constant(picks.reshape(1, 1, rows.shape[3], -1), rows.dtype))


def _is_tiled(x: Tensor) -> bool:
    """Whether it comes straight from a layer. Leaving that layer's tiles would cost more than it gains."""
    for _ in range(_REACH):
        if not x.is_a(Kind.ELEMENTWISE, Kind.ROWWISE):
            break
        x = max(x.inputs, key=lambda each: (each.size, not each.is_constant))
    return x.is_a(*_LAYERS)


def _gains(before: Shape, after: Shape) -> bool:
    return _cost(before) >= max(MIN_GAIN * _cost(after), _cost(after) + MIN_SAVED_TILES)


def _cost(shape: Shape) -> int:
    return tiles(shape) + TILES_PER_ROW * math.prod(shape[:-2])


def _sources(y: Tensor, size: int) -> list[Shape]:
    """The shapes that its operands of this size were reshaped from."""
    return [x.inputs[0].shape for x in y.inputs if x.op == "Reshape" and x.size == size and x.inputs[0].rank]


def _any_shape(y: Tensor) -> Shape:
    """One that an operand already has, or else one with its last axis, unless another is far better."""
    grids = [fullest_grid(y.size // depth, depth) for depth in divisors(y.size) if depth <= MAX_DEPTH]
    best = min(grids, key=lambda shape: (tiles(shape), shape[3] % (2 * TILE_DEPTH) > 0, -shape[3]))
    sources = _sources(y, y.size)
    alike = [fullest_grid(y.size // shape[-1], shape[-1]) for shape in (*sources, y.shape)]
    return next((shape for shape in (*sources, *alike) if len(shape) == 4 and _cost(shape) <= 2 * _cost(best)), best)


def _rows_shape(y: Tensor, depth: int) -> Shape:
    size = max(each.size for each in (y, y.inputs[0]))
    best = fullest_grid(size // depth, depth)
    known = (shape for shape in _sources(y, size) if len(shape) == 4 and shape[3] == depth)
    return next((shape for shape in known if _cost(shape) <= 2 * _cost(best)), best)
