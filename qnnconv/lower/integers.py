"""Integer and bool forms of ops that the HTP has only for other types."""

from qnnconv.graph import Tensor
from qnnconv.graph.rewrite import Rules
from qnnconv.graph.types import BOOL, INT32

rules = Rules()


@rules("Neg")
def negate_by_subtracting(neg: Tensor) -> Tensor | None:
    return None if neg.is_float else 0 - neg.inputs[0]


@rules("Gather")
def gather_bools_as_integers(gather: Tensor) -> Tensor | None:
    x, indices = gather.inputs
    return gather.with_inputs(x.cast(INT32), indices).cast(BOOL) if x.dtype == BOOL else None
