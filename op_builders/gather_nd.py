"""GatherND, as one Gather over the indexed axes joined together."""

import math

import numpy as np

from op_builders.gather import from_start
from qnnconv.frontend.builder import OpBuilder, register
from qnnconv.graph import Shape, Tensor
from qnnconv.graph import functions as fn


def row_numbers(indices: Tensor, sizes: Shape) -> Tensor:
    """Where the tuples of indices along the last axis point, once axes of these sizes are joined into one."""
    rows = fn.full(indices, indices.shape[:-1], 0)
    for axis, size in enumerate(sizes):
        column = from_start(fn.slice_axis(indices, -1, axis, axis + 1), size).reshape(rows.shape)
        rows = rows * size + column if axis else column
    return rows


@register("GatherND")
class GatherNDBuilder(OpBuilder):
    def build(self, x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
        last = batch_dims + indices.shape[-1]
        self.require(last <= x.rank, f"its indices address {last} axes of shape {list(x.shape)}")
        self.require(x.shape[:batch_dims] == indices.shape[:batch_dims], "its inputs differ in their batch axes")
        sizes = x.shape[batch_dims:last]
        rows = row_numbers(indices, sizes)
        batches = np.arange(math.prod(x.shape[:batch_dims])) * math.prod(sizes)
        rows = rows + batches.reshape(x.shape[:batch_dims] + (1,) * (rows.rank - batch_dims))
        table = x.reshape((math.prod(x.shape[:last]), math.prod(x.shape[last:])))
        return fn.take(table, rows.reshape((rows.size,)), 0).reshape(rows.shape + x.shape[last:])
