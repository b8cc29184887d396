"""Moving integers and bools in the ways that the HTP gets right."""

import math

from qnnconv.graph import Tensor
from qnnconv.graph import functions as fn
from qnnconv.graph.integers import is_integer
from qnnconv.graph.rewrite import Rules
from qnnconv.graph.types import BOOL, INT32

_MISREAD_ROWS = (2, 4, 8)  # lengths
_MAX_SHORT_ROWS = 16

rules = Rules()


@rules("Slice")
def gather_strided_integers(y: Tensor) -> Tensor | None:
    """Many strided slices of integers do not compile."""
    x, ranges = y.inputs[0], [range(*each) for each in y.params["ranges"]]
    strided = [axis for axis, span in enumerate(ranges) if abs(span.step) > 1]
    if not is_integer(y.dtype) or not strided:
        return None
    x = fn.sliced(x, [range(x.shape[axis]) if axis in strided else span for axis, span in enumerate(ranges)])
    for axis in strided:
        x = x.apply("Gather", x.graph.constant(ranges[axis], INT32), axis=axis)
    return x


@rules("Pad")
def pad_by_concatenating(pad: Tensor) -> Tensor | None:
    if pad.is_float:
        return None
    x = pad.inputs[0]
    for axis, amounts in enumerate(pad.params["pad_amount"]):
        shapes = ((*x.shape[:axis], amount, *x.shape[axis + 1 :]) for amount in amounts)
        before, after = (fn.full(x, shape, pad.params["pad_constant_value"]) for shape in shapes)
        x = fn.concat([before, x, after], axis)
    return x


@rules("Concat")
def compute_uniform_parts(y: Tensor) -> Tensor | None:
    """The compiler takes a constant part of one value for padding, which it then gets wrong or cannot build."""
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


@rules("Gather")
def gather_short_rows_by_element(y: Tensor) -> Tensor | None:
    (x, indices), axis = y.inputs, y.params["axis"]
    row = math.prod(x.shape[axis + 1 :])
    if not is_integer(y.dtype) or row not in _MISREAD_ROWS or indices.size <= _MAX_SHORT_ROWS:
        return None
    table = x.reshape((-1, x.shape[axis], row))
    each = fn.broadcast_to(indices.reshape((1, -1, 1)), (table.shape[0], 1, row))
    return table.apply("GatherElements", each, axis=1).reshape(y.shape)
