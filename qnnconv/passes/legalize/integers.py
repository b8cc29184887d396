"""Integer forms of ops that the HTP has only for floats, or gets wrong."""

import math

import numpy as np

from qnnconv.graph import Tensor
from qnnconv.graph import functions as fn
from qnnconv.graph.integers import INT32_MAX, floor_mod, integer_range, is_narrow
from qnnconv.graph.rewrite import Rules
from qnnconv.graph.types import INT32
from qnnconv.passes.legalize.quirks import int_barrier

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


@rules("CumSum")
def accumulate_by_doubling(total: Tensor) -> Tensor | None:
    """The HTP's running sums of integers pass through float32, and for many shapes are wrong or do not compile."""
    return None if total.is_float else fn.scan(total.inputs[0], total.params["axis"], Tensor.__add__)


@rules("Pow")
def raise_by_squaring(power: Tensor) -> Tensor | None:
    if power.is_float:
        return None
    base, exponent = power.inputs
    size = exponent.apply("Abs")
    size = size.apply("Min", size.apply("Rem", 2) + 30)  # any higher power of 2 or more overflows
    result, square = fn.full(base, power.shape, 1), base
    for bit in range(5):
        wanted = (size / (1 << bit)).apply("Rem", 2) > 0
        if wanted.scalar is None:
            result = fn.where(wanted, result * square, result)
        elif wanted.scalar:
            result = result * square
        square = square * square
    if exponent.is_constant and exponent.value.min() >= 0:
        return result
    return fn.where((exponent < 0) & (base.apply("Abs") > 1), 0, result)


@rules("BitAnd")
def mask_bit_by_bit(y: Tensor) -> Tensor:
    a, b = (x.cast(INT32) for x in y.inputs)
    if (mask := int(b.scalar or 0)) > 0 and mask & (mask + 1) == 0 and mask < INT32_MAX:
        return floor_mod(a, mask + 1).cast(y.dtype)
    least, most = integer_range(y.dtype if is_narrow(y.dtype) else INT32)
    powers = 2 ** np.arange(most.bit_length())

    def low_bits(x: Tensor) -> Tensor:
        return (fn.unsqueeze(fn.where(x < 0, x - least, x), [-1]) / powers).apply("Rem", 2)

    low = fn.reduce("ReduceSum", low_bits(a) * low_bits(b) * powers, [-1], keep=False)
    return fn.where((a < 0) & (b < 0), low + least, low).cast(y.dtype)


@rules("Sign")
def clip_for_the_sign(y: Tensor) -> Tensor | None:
    """Older SDKs have no Sign of integers."""
    return None if y.is_float else fn.clip(y.inputs[0].cast(INT32), -1, 1).cast(y.dtype)


@rules("Mul")
def keep_outer_product_of_integers_apart(y: Tensor) -> Tensor | None:
    """Two operands that were of one shape before a Reshape are multiplied in that shape, without broadcasting."""
    a, b = y.inputs
    if not y.is_float and a.op == b.op == "Reshape" and a.size == b.size < y.size:
        return y.with_inputs(int_barrier(a), b)
    return None
