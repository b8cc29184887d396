"""Forms of ops that the HTP does not have for bools."""

from qnnconv.graph import Tensor
from qnnconv.graph.rewrite import Rules
from qnnconv.graph.types import BOOL, INT32

rules = Rules()


@rules("Select", "Equal", "NotEqual", "Max", "Min")
def write_as_logic(y: Tensor) -> Tensor | None:
    *_, a, b = y.inputs
    if a.dtype != BOOL:
        return None
    match y.op:
        case "Select":
            return (y.inputs[0] & a) | (~y.inputs[0] & b)
        case "Equal":
            return ~(a ^ b)
        case "NotEqual":
            return a ^ b
    return a | b if y.op == "Max" else a & b


@rules("Gather", "GatherElements", "ScatterRows", "ReduceMax", "ReduceMin", "ArgMax", "ArgMin", "TopK")
def treat_bools_as_integers(y: Tensor) -> Tensor | None:
    if y.inputs[0].dtype != BOOL:
        return None
    return y.with_inputs(*(x.cast(INT32) if x.dtype == BOOL else x for x in y.inputs)).cast(y.dtype)
