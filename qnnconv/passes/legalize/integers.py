"""Integer and bool forms of ops that the HTP has only for floats."""

import itertools
import math

import numpy as np

from qnnconv.graph import Tensor, Trait
from qnnconv.graph import functions as fn
from qnnconv.graph.integers import INT32_MAX, floor_mod, integer_range, is_narrow
from qnnconv.graph.ops.definition import resized
from qnnconv.graph.rewrite import Rules
from qnnconv.graph.types import BOOL, INT32

rules = Rules()


@rules("Select", "Equal", "NotEqual", "Max", "Min")
def write_as_logic(y: Tensor) -> Tensor | None:
    """Select, Equal, Max or Min of bools -> And, Or, Xor and Not."""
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


@rules(Trait.INDEXED, Trait.SEARCH, "ReduceMax", "ReduceMin")
def treat_bools_as_integers(y: Tensor) -> Tensor | None:
    """f(bools) -> Cast(f(Cast(bools, int32)))."""
    if y.inputs[0].dtype != BOOL:
        return None
    return y.with_inputs(*(x.cast(INT32) if x.dtype == BOOL else x for x in y.inputs)).cast(y.dtype)


@rules("Neg", "Relu", "Clip", "Prelu", "ReduceMean", "MatMul", "Floor", "Ceil", "Round")
def write_out_for_integers(y: Tensor) -> Tensor | None:
    """f(integers) -> its definition, such as Neg(x) -> 0 - x, and Floor(x) -> x."""
    if y.is_float:
        return None
    x = y.inputs[0]
    match y.op:
        case "Neg":
            return 0 - x
        case "Relu" | "Clip":
            return fn.clip(x, y.params.get("min_value", 0), y.params.get("max_value", math.inf))
        case "Prelu":
            return fn.where(x < 0, x * y.inputs[1], x)
        case "ReduceMean":
            return x.apply("ReduceSum", **y.params) / (x.size // y.size)
        case "MatMul":
            w = fn.move_axis(y.inputs[1], -1, -2) if y.params.get("transpose_in1") else y.inputs[1]
            return fn.reduce("ReduceSum", fn.unsqueeze(x, [-1]) * fn.unsqueeze(w, [-3]), [-2], keep=False)
    return x


@rules("Pad")
def pad_by_concatenating(pad: Tensor) -> Tensor | None:
    """Pad(x) -> Concat(fill, x, fill) along each axis."""
    if pad.is_float:
        return None
    x = pad.inputs[0]
    for axis, amounts in enumerate(pad.params["pad_amount"]):
        before, after = (fn.full(x, resized(x.shape, axis, n), pad.params["pad_constant_value"]) for n in amounts)
        x = fn.concat([before, x, after], axis)
    return x


@rules("Conv2d", "Conv3d")
def convolve_integers(conv: Tensor) -> Tensor | None:
    """Conv(x, w) -> the sum of a MatMul for each tap. The HTP's convolutions never give their 32-bit sums."""
    if conv.is_float:
        return None
    (x, w, y), params = conv.inputs, conv.params
    padded, group = fn.pad(x, [(0, 0), *params["pad_amount"], (0, 0)]), params["group"]
    for tap in itertools.product(*map(range, w.shape[:-2])):
        axes = zip(tap, params["dilation"], conv.shape[1:-1], params["stride"])
        spans = [range(at * gap, at * gap + count * step, step) for at, gap, count, step in axes]
        pixels = fn.sliced(padded, [range(x.shape[0]), *spans, range(x.shape[-1])]).reshape((-1, group, w.shape[-2]))
        filters = fn.sliced(w, [*(range(at, at + 1) for at in tap), *map(range, w.shape[-2:])])
        filters = filters.reshape((w.shape[-2], group, -1)).transpose((1, 0, 2))
        y = y + pixels.transpose((1, 0, 2)).apply("MatMul", filters).transpose((1, 0, 2)).reshape(conv.shape)
    return y


@rules("Pow")
def raise_by_squaring(power: Tensor) -> Tensor | None:
    """Pow(x, n) -> the product of those of x, x², x⁴, ... that the bits of n select."""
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
    """a & b -> the sum of the products of their bits, and a & (2ⁿ - 1) -> a mod 2ⁿ."""
    a, b = (x.cast(INT32) for x in y.inputs)
    if (mask := int(b.scalar or 0)) > 0 and mask & (mask + 1) == 0 and mask < INT32_MAX:
        return floor_mod(a, mask + 1).cast(y.dtype)
    least, most = integer_range(y.dtype if is_narrow(y.dtype) else INT32)
    powers = 2 ** np.arange(most.bit_length())

    def low_bits(x: Tensor) -> Tensor:
        return (fn.unsqueeze(fn.where(x < 0, x - least, x), [-1]) / powers).apply("Rem", 2)

    low = fn.reduce("ReduceSum", low_bits(a) * low_bits(b) * powers, [-1], keep=False)
    return fn.where((a < 0) & (b < 0), low + least, low).cast(y.dtype)
