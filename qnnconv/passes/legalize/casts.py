"""Casts that the HTP would get wrong."""

import numpy as np

from qnnconv.graph import Tensor
from qnnconv.graph.encoding import Encoding
from qnnconv.graph.integers import is_integer
from qnnconv.graph.ops.elementwise import COMPARISONS
from qnnconv.graph.rewrite import Rules
from qnnconv.graph.types import BOOL, FLOAT32
from qnnconv.passes.canonicalize.whole_numbers.inputs import from_input

_SIGNS = Encoding(np.asarray(2.0**-120), np.asarray(128), 8, False)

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


@rules(*COMPARISONS)
def compare_input_with_zero(y: Tensor) -> Tensor | None:
    """A float32 too small for fp16 is not zero. Quantizing reads it whole, and with the finest step keeps its sign."""
    a, b = y.inputs
    x, zero = (b, a) if a.is_constant else (a, b)
    if not x.is_float or zero.scalar != 0:
        return None
    signs = from_input(x, lambda edge: edge.apply("FakeQuantize", encoding=_SIGNS))
    return None if signs is None else y.with_inputs(*(signs if each is x else each for each in y.inputs))
