"""Integer forms of ops that the HTP has only for floats, or gets wrong."""

import math

from qnnconv.graph import Tensor
from qnnconv.graph import functions as fn
from qnnconv.graph.rewrite import Rules

rules = Rules()


@rules("Neg")
def negate_by_subtracting(neg: Tensor) -> Tensor | None:
    return None if neg.is_float else 0 - neg.inputs[0]


@rules("Relu", "Clip", "Prelu")
def activate_integers(y: Tensor) -> Tensor | None:
    if y.is_float:
        return None
    x = y.inputs[0]
    if y.op == "Prelu":
        return fn.where(x < 0, x * y.inputs[1], x)
    return fn.clip(x, y.params.get("min_value", 0), y.params.get("max_value", math.inf))


@rules("Floor", "Ceil", "Round")
def leave_integers_whole(y: Tensor) -> Tensor | None:
    return None if y.is_float else y.inputs[0]


@rules("ReduceMean")
def average_integers(mean: Tensor) -> Tensor | None:
    x = mean.inputs[0]
    return None if mean.is_float else x.apply("ReduceSum", **mean.params) / (x.size // mean.size)


@rules("MatMul")
def multiply_integer_matrices(y: Tensor) -> Tensor | None:
    if y.is_float:
        return None
    a, b = y.inputs
    b = fn.move_axis(b, -1, -2) if y.params.get("transpose_in1") else b
    return fn.reduce("ReduceSum", fn.unsqueeze(a, [-1]) * fn.unsqueeze(b, [-3]), [-2], keep=False)


@rules("Pad")
def pad_by_concatenating(pad: Tensor) -> Tensor | None:
    if pad.is_float:
        return None
    x = pad.inputs[0]
    for axis, amounts in enumerate(pad.params["pad_amount"]):
        shapes = ((*x.shape[:axis], amount, *x.shape[axis + 1 :]) for amount in amounts)
        before, after = (fn.full(x, shape, pad.params["pad_constant_value"]) for shape in shapes)
        x = fn.concat([before, x, after], axis)
    return x
