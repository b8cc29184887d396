"""Casts that the HTP would get wrong."""

from qnnconv.graph import Tensor
from qnnconv.graph.integers import is_integer
from qnnconv.graph.rewrite import Rules
from qnnconv.graph.types import BOOL, FLOAT32

rules = Rules()


@rules("Cast")
def compare_with_zero(cast: Tensor) -> Tensor | None:
    """The HTP's own Cast to bool makes 0.3 false."""
    return cast.inputs[0].apply("NotEqual", 0) if cast.dtype == BOOL != cast.inputs[0].dtype else None


@rules("Cast")
def truncate_input_itself(cast: Tensor) -> Tensor | None:
    """Only a Cast straight from a float32 input sees all of its digits."""
    match cast.inputs[0]:
        case Tensor("CastIn", [edge]) if edge.dtype == FLOAT32 and is_integer(cast.dtype):
            return cast.with_inputs(edge)
    return None
