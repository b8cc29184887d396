"""Reductions."""

from op_builders.shapes import Ints
from qnnconv.frontend.builder import OpBuilder, register
from qnnconv.graph import Tensor
from qnnconv.graph import functions as fn


@register("ReduceSum", "ReduceMean", "ReduceMax", "ReduceMin")
class ReduceBuilder(OpBuilder):
    """The axes must be constant."""

    def build(self, x: Tensor, axes: Ints | None = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0) -> Tensor:
        chosen = [] if axes is None else self.ints(axes, "list of axes")
        return fn.reduce(self.node.op_type, x, chosen or range(0 if noop_with_empty_axes else x.rank), bool(keepdims))
