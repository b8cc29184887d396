"""Slices, gathers, pads and broadcasts that the SDK gets wrong."""

import math

import numpy as np

from qnnconv.errors import QnnconvError
from qnnconv.graph import Graph, Tensor
from qnnconv.graph import functions as fn
from qnnconv.graph.errata import Errata, avoids
from qnnconv.graph.integers import is_integer
from qnnconv.graph.types import BOOL, FLOAT32, INT32, storage_type

CHANNEL_BLOCK = 32  # channels in one of the HTP's tiles

erratum = Errata("Moving data")
erratum.declare(add_live_op="constant -> Select(input, constant, constant). A binary with no op to run does not run.")


def add_live_op(graph: Graph) -> None:
    if not all(y.inputs[0].is_constant for y in graph.outputs) or not avoids(graph, "add_live_op"):
        return
    if not graph.inputs:
        raise QnnconvError("the model has no inputs left, and the HTP runs no graph without one")
    port = min(graph.inputs, key=lambda x: x.size)
    first = fn.slice_axis(port.apply("CastIn", dtype=port.dtype).reshape((port.size,)), 0, 0, 1)
    output = min(graph.outputs, key=lambda y: (y.is_float, y.size))
    constant = output.inputs[0]
    values = constant.reshape((constant.size,))
    if values.is_float and np.array_equal(values.value, values.cast(INT32).value) and output.dtype == FLOAT32:
        values = values.cast(INT32)  # whole numbers then stay exact
    graph.replace(constant, fn.where(first.cast(bool), values, values).reshape(constant.shape), [output])


@erratum("Slice")
def gather_first_quarter(y: Tensor) -> Tensor | None:
    """Slice(x) -> Gather(x). The first quarter of an odd number of rows of 16, 32 or 64 bytes comes out wrong."""
    x = y.inputs[0]
    for axis, (span, size) in enumerate(zip(y.params["ranges"], x.shape)):
        row_bytes = math.prod(x.shape[axis:]) * storage_type(x.dtype).itemsize
        rows = next((count for count in reversed(y.shape[:axis]) if count > 1), 2)
        if range(*span) == range(size // 4) and size % 4 == 0 and row_bytes in (16, 32, 64) and rows % 2:
            return _slice_by_gathering(y, [axis])
    return None


@erratum("Slice")
def gather_strided_integers(y: Tensor) -> Tensor | None:
    """Slice(x, step) -> Gather(x). Many strided slices of integers do not compile."""
    strided = [axis for axis, (_, _, step) in enumerate(y.params["ranges"]) if abs(step) > 1]
    return _slice_by_gathering(y, strided) if strided and is_integer(y.dtype) else None


def _slice_by_gathering(y: Tensor, axes: list[int]) -> Tensor:
    x, ranges = y.inputs[0], [range(*each) for each in y.params["ranges"]]
    x = fn.sliced(x, [range(x.shape[axis]) if axis in axes else span for axis, span in enumerate(ranges)])
    for axis in axes:
        x = x.apply("Gather", x.graph.constant(ranges[axis], INT32), axis=axis)
    return x


@erratum("Gather")
def gather_short_rows_by_element(y: Tensor) -> Tensor | None:
    """Gather(x) -> GatherElements(x). A Gather of over 16 rows of 2, 4 or 8 integers misreads them."""
    (x, indices), axis = y.inputs, y.params["axis"]
    row = math.prod(x.shape[axis + 1 :])
    if not is_integer(y.dtype) or row not in (2, 4, 8) or indices.size <= 16:
        return None
    table = x.reshape((-1, x.shape[axis], row))
    each = fn.broadcast_to(indices.reshape((1, -1, 1)), (table.shape[0], 1, row))
    return table.apply("GatherElements", each, axis=1).reshape(y.shape)


@erratum("Pad")
def append_channels(y: Tensor) -> Tensor | None:
    """Pad(x) -> Concat(x, fill). Most ops read noise from channels that a Pad adds to a count that is no multiple
    of 32."""
    *others, (before, after) = y.params["pad_amount"]
    if not (y.is_float and after and y.inputs[0].shape[-1] % CHANNEL_BLOCK):
        return None
    fill = y.params["pad_constant_value"]
    x = fn.pad(y.inputs[0], [*others, (0, 0)], fill)
    return fn.concat([fn.full(x, (*x.shape[:-1], before), fill), x, fn.full(x, (*x.shape[:-1], after), fill)], -1)


@erratum("Concat")
def compute_uniform_parts(y: Tensor) -> Tensor | None:
    """Concat(x, constant) -> Concat(x, the constant computed from x). An integer or bool constant of one value is
    taken for padding, which then comes out wrong or does not compile."""
    uniform = [] if y.is_float else [x for x in y.inputs if x.is_constant and x.value.min() == x.value.max()]
    if not uniform:
        return None
    live = next(x for x in y.inputs if not x.is_constant)
    seed = fn.sliced(live, [range(1)] * live.rank)

    def computed(constant: Tensor) -> Tensor:
        value = constant.value.flat[0]
        if y.dtype == BOOL:
            return fn.broadcast_to(seed | ~seed if value else seed & ~seed, constant.shape)
        return fn.broadcast_to(fn.where(seed.cast(BOOL), value, fn.full(seed, (), value)), constant.shape)

    return y.with_inputs(*(computed(x) if x in uniform else x for x in y.inputs))


@erratum("Mul")
def repeat_short_factor(y: Tensor) -> Tensor | None:
    """x * factor -> x * Tile(factor). Ahead of some ops, [n, 1, w, c] times [n, 1, 1, c] with c below 8 reads the
    factor from the first image only."""
    if not (y.is_float and y.rank == 4 and y.shape[1] == 1 and 1 < y.shape[3] < 8):
        return None
    batch, _, width, channels = y.shape
    if batch == 1 or width == 1 or all(x.shape != (batch, 1, 1, channels) for x in y.inputs):
        return None
    return y.with_inputs(*(fn.broadcast_to(x, y.shape) for x in y.inputs))
