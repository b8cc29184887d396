"""Det, by Gaussian elimination with the largest pivot of each column."""

import numpy as np

from qnnconv.frontend.builder import OpBuilder, register
from qnnconv.graph import Tensor
from qnnconv.graph import functions as fn


@register("Det")
class DetBuilder(OpBuilder):
    def build(self, x: Tensor) -> Tensor:
        self.require(x.rank >= 2 and x.shape[-1] == x.shape[-2], f"shape {list(x.shape)} is not of square matrices")
        result = fn.full(x, (*x.shape[:-2], 1, 1), 1)
        while size := x.shape[-1]:
            best = fn.slice_axis(x, -1, 0, 1).apply("Abs").apply("ArgMax", axis=x.rank - 2)
            is_best = best.apply("Equal", np.arange(size)[:, None])
            pivot, pivot_row = fn.split(fn.reduce("ReduceSum", fn.where(is_best, x, 0), [-2]), -1, [1, size - 1])
            result = result * fn.where(best > 0, -pivot, pivot)  # the first row takes the pivot's place
            others = fn.slice_axis(fn.where(is_best, fn.slice_axis(x, -2, 0, 1), x), -2, 1, None)
            column, rest = fn.split(others, -1, [1, size - 1])
            x = rest - column / fn.where(pivot.apply("Equal", 0), 1, pivot) * pivot_row
        return fn.squeeze(result, [-2, -1])
