"""Slices that the HTP gets wrong, alone or beside another op."""

import math

from qnnconv.graph import Tensor
from qnnconv.graph import functions as fn
from qnnconv.graph.rewrite import Rules
from qnnconv.graph.types import INT32, storage_type
from qnnconv.passes.legalize.barriers import barrier

_MISREAD_ROW_BYTES = (16, 32, 64)

rules = Rules()


@rules("Slice")
def gather_first_quarter(y: Tensor) -> Tensor | None:
    """The first quarter of each of an odd number of short rows comes out wrong."""
    x, ranges = y.inputs[0], [range(*each) for each in y.params["ranges"]]
    for axis, (span, size) in enumerate(zip(ranges, x.shape)):
        row_bytes = math.prod(x.shape[axis:]) * storage_type(x.dtype).itemsize
        rows = next((count for count in reversed(y.shape[:axis]) if count > 1), 2)
        if span == range(size // 4) and size % 4 == 0 and row_bytes in _MISREAD_ROW_BYTES and rows % 2:
            others = fn.sliced(x, [range(size) if at == axis else each for at, each in enumerate(ranges)])
            return others.apply("Gather", x.graph.constant(span, INT32), axis=axis)
    return None


@rules("Pad")
def keep_crop_from_padding(y: Tensor) -> Tensor | None:
    """Along one axis, the compiler joins a Slice and a Pad into something else."""
    x = y.inputs[0]
    if x.op != "Slice" or not x.is_float:
        return None
    both = any(any(pads) and old != new for pads, old, new in zip(y.params["pad_amount"], x.inputs[0].shape, x.shape))
    return y.with_inputs(barrier(x)) if both else None
