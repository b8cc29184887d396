"""Matrix products that the HTP gets wrong."""

from qnnconv.graph import Tensor
from qnnconv.graph import functions as fn
from qnnconv.graph.rewrite import Rules

rules = Rules()


@rules("MatMul")
def repeat_matrices_over_the_batch(y: Tensor) -> Tensor | None:
    """After a Reshape, at some sizes, the right operand is not broadcast along the first of two batch axes."""
    a, b = y.inputs
    if a.op != "Reshape" or not a.rank == b.rank == 4 or not b.shape[0] == 1 < a.shape[0]:
        return None
    return y.with_inputs(a, fn.broadcast_to(b, (*a.shape[:2], 1, 1)))
