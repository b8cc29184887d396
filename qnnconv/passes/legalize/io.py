"""Keeping values exact on their way into and out of the graph, where float32 would pass through fp16."""

import numpy as np

from qnnconv.graph import Graph, Tensor, Trait
from qnnconv.graph.encoding import Encoding
from qnnconv.graph.errata import avoids, barrier
from qnnconv.graph.integers import is_integer, is_narrow
from qnnconv.graph.rewrite import Rules
from qnnconv.graph.types import FLOAT32
from qnnconv.passes.canonicalize.whole_numbers.inputs import from_input

_SIGNS = Encoding(np.asarray(2.0**-120), np.asarray(128), 8, False)  # a step so fine that only zero rounds to zero

rules = Rules()


def keep_outputs_exact(graph: Graph) -> None:
    for output in graph.outputs:
        y = output.inputs[0]
        computes_integers = is_integer(y.dtype) and y.op not in ("Constant", "QuantizeLinear")
        with graph.at(output.origin):
            if output.dtype == FLOAT32 and y.op == "Cast" and y.dtype.itemsize >= 4 and is_integer(y.inputs[0].dtype):
                graph.replace(y, barrier(y.inputs[0]), [output])  # a Cast straight to the output skips fp16
            elif computes_integers and is_narrow(output.dtype) and avoids(graph, "separate_narrow_output"):
                graph.replace(y, barrier(y), [output])


@rules("Cast")
def truncate_input_itself(cast: Tensor) -> Tensor | None:
    """Cast(CastIn(x), int) -> Cast(x, int). Only a Cast straight from a float32 input sees all of its digits."""
    match cast.inputs[0]:
        case Tensor("CastIn", [port]) if port.dtype == FLOAT32 and is_integer(cast.dtype):
            return cast.with_inputs(port)
    return None


@rules(Trait.COMPARISON)
def compare_input_with_zero(y: Tensor) -> Tensor | None:
    """input > 0 -> FakeQuantize(input) > 0. Quantizing keeps the sign of a float32 that fp16 would round to zero."""
    a, b = y.inputs
    x, zero = (b, a) if a.is_constant else (a, b)
    if not x.is_float or zero.scalar != 0:
        return None
    signs = from_input(x, lambda port: port.apply("FakeQuantize", encoding=_SIGNS))
    return None if signs is None else y.with_inputs(*(signs if each is x else each for each in y.inputs))
