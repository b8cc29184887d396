"""GatherND, as one Gather over the indexed axes joined together."""

import math

import numpy as np

from op_builders.gather import from_start
from qnnconv.frontend.builder import OpBuilder, register
from qnnconv.graph import Tensor
from qnnconv.graph import functions as fn


@register("GatherND")
class GatherNDBuilder(OpBuilder):
    def build(self, x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
        last = batch_dims + indices.shape[-1]
        self.require(last <= x.rank, f"its indices address {last} axes of shape {list(x.shape)}")
        self.require(x.shape[:batch_dims] == indices.shape[:batch_dims], "its inputs differ in their batch axes")
        sizes = x.shape[batch_dims:last]
        strides = np.array([math.prod(sizes[axis + 1 :]) for axis in range(len(sizes))])
        rows = fn.reduce("ReduceSum", from_start(indices, np.array(sizes)) * strides, [-1], keep=False)
        batches = np.arange(math.prod(x.shape[:batch_dims])) * math.prod(sizes)
        rows = rows + batches.reshape(x.shape[:batch_dims] + (1,) * (rows.rank - batch_dims))
        table = x.reshape((math.prod(x.shape[:last]), math.prod(x.shape[last:])))
        return fn.take(table, rows.reshape((rows.size,)), 0).reshape(rows.shape + x.shape[last:])
