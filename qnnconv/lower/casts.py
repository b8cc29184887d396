"""Casts that the HTP would get wrong."""

from qnnconv.graph import Tensor
from qnnconv.graph.rewrite import Rules
from qnnconv.graph.types import BOOL

rules = Rules()


@rules("Cast")
def compare_with_zero(cast: Tensor) -> Tensor | None:
    """The HTP's own Cast to bool makes 0.3 false."""
    return cast.inputs[0].apply("NotEqual", 0) if cast.dtype == BOOL != cast.inputs[0].dtype else None
