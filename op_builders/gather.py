"""Reading by indices."""

from qnnconv.errors import Refusal
from qnnconv.frontend.builder import OpBuilder, register
from qnnconv.graph import Operand, Tensor
from qnnconv.graph import functions as fn


def from_start(indices: Tensor, size: Operand) -> Tensor:
    """Negative indices count from the end in ONNX, and abort the run on the HTP."""
    wrapped = fn.where(indices < 0, indices + size, indices)
    if wrapped.is_constant and ((wrapped < 0) | (wrapped >= size)).value.any():
        raise Refusal("one of its constant indices is out of range")
    return wrapped


@register("Gather")
class GatherBuilder(OpBuilder):
    def build(self, x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
        return fn.take(x, from_start(indices, x.shape[axis]), axis)
