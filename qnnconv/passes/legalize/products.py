"""Matrix products that the HTP gets wrong."""

from qnnconv.graph import Tensor
from qnnconv.graph import functions as fn
from qnnconv.graph.rewrite import Rules

rules = Rules()


@rules("MatMul")
def share_matrices_over_the_batch(y: Tensor) -> Tensor | None:
    """After a Reshape, at some sizes, the right operand is not broadcast along the first of two batch axes."""
    a, b = y.inputs
    if a.op != "Reshape" or a.rank != 4 or a.shape[0] == 1 or (b.rank == 4 and b.shape[0] > 1):
        return None
    if b.size == b.shape[-2] * b.shape[-1]:
        return y.with_inputs(a.reshape((1, -1, *a.shape[2:])), b).reshape(y.shape)
    return y.with_inputs(a, fn.broadcast_to(b, (*a.shape[:2], 1, 1)))
