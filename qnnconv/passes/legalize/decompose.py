"""Ops that the HTP lacks, written out in those that it has."""

import math

import numpy as np

from qnnconv.graph import Tensor
from qnnconv.graph import functions as fn
from qnnconv.graph.rewrite import Rules
from qnnconv.graph.types import FLOAT16, FP16_MAX
from qnnconv.passes.legalize.quirks import UNDERFLOWING_EXPONENT

MAX_RUNNING_SUM, SUMMED_BLOCK = 8, 256

rules = Rules()


@rules("Rem")
def write_out_remainder(remainder: Tensor) -> Tensor:
    a, b = remainder.inputs
    if not remainder.is_float:
        return a - a / b * b
    size, period = a.apply("Abs"), b.apply("Abs")
    rest = size - (size / period).apply("Floor") * period
    # The HTP's quotient may be a little off, and so on the wrong side of a whole number.
    rest = fn.where(rest < 0, rest + period, fn.where(rest >= period, rest - period, rest))
    return rest * a.apply("Sign")


@rules("Erf")
def write_out_erf(erf: Tensor) -> Tensor:
    """tanh of an odd polynomial, within 4e-5."""
    x = fn.clip(erf.inputs[0], -4, 4)
    square = x * x
    return (x * (2 / math.sqrt(math.pi) + square * (0.104081 - 0.0017865 * square))).apply("Tanh")


@rules("FineGelu")
def write_out_fine_gelu(y: Tensor) -> Tensor:
    """Relu less |x| Φ(-|x|), with a cubic for log Φ. Below zero, where most values lie, it is 3 to 18 times closer."""
    x = y.inputs[0]
    size = fn.clip(x.apply("Abs"), 0, 6)
    return x.apply("Relu") - size * (((size * -0.016601 - 0.34834) * size - 0.77979) * size - 0.69651).apply("Exp")


@rules("Expm1")
def write_out_expm1(y: Tensor) -> Tensor:
    x = y.inputs[0]
    near = fn.clip(x, -1, 1)
    return fn.where(x.apply("Abs") < 0.25, near * (1 + near * (0.5 + near * (1 / 6))), x.apply("Exp") - 1)


@rules("Log1p")
def write_out_log1p(y: Tensor) -> Tensor:
    """Near zero, where fp16 would lose x in 1 + x, it is the series of 2 atanh(x / (2 + x))."""
    x = y.inputs[0]
    ratio = (near := fn.clip(x, -0.5, 0.5)) / (near + 2)
    square = ratio * ratio
    return fn.where(x.apply("Abs") < 0.5, ratio * (2 + square * (2 / 3 + square * 0.4)), (x + 1).apply("Log"))


@rules("Softplus")
def write_out_softplus(y: Tensor) -> Tensor | None:
    """The HTP's own is 3% off, and NaN far below zero. The polynomial is log(1 + e), within 0.05% of it."""
    if all(reader.op == "Tanh" for reader in y.readers):
        return None
    x = y.inputs[0]
    e = (-x.apply("Abs")).apply("Exp")
    return x.apply("Relu") + e * (0.99955 + e * (-0.48550 + e * (0.25172 + e * -0.07285)))


@rules("Tanh")
def write_out_mish_gate(y: Tensor) -> Tensor | None:
    match y.inputs[0]:
        case Tensor("Softplus", [x]):
            e = fn.clip(x, UNDERFLOWING_EXPONENT, 4.75).apply("Exp")  # from there on the gate is 1 in fp16
            return (odds := e * (e + 2)) / (odds + 2)
    return None


@rules("LogSoftmax")
def write_out_log_softmax(y: Tensor) -> Tensor:
    """The HTP's own is wrong for rows of one value, and for large values."""
    shifted = y.inputs[0] - fn.reduce("ReduceMax", y.inputs[0], [-1])
    powers = shifted.apply("Exp")
    peaks = (shifted >= 0).cast(y.dtype)  # summed apart, so that the small terms of a confident row still count
    others = fn.reduce("ReduceSum", powers * (1 - peaks), [-1]) + (fn.reduce("ReduceSum", peaks, [-1]) - 1)
    logarithm = others.apply("Log1p")
    if y.shape[-1] > FP16_MAX:  # the sum may overflow, where the mean is still accurate
        by_mean = fn.reduce("ReduceMean", powers, [-1]).apply("Log") + math.log(y.shape[-1])
        logarithm = fn.where(others < FP16_MAX / 2, logarithm, by_mean)
    return shifted - logarithm


@rules("CumSum")
def accumulate_by_a_product(y: Tensor) -> Tensor | None:
    """The HTP's CumSum rounds to fp16 at every step, and so drifts. A matrix product does not."""
    axis = y.params["axis"]
    if not y.is_float or y.shape[axis] <= MAX_RUNNING_SUM:
        return None

    def of_rows(x: Tensor) -> Tensor:
        length, block = x.shape[-1], min(x.shape[-1], SUMMED_BLOCK)
        blocks = fn.pad_axis(x, -1, 0, -length % block).reshape((-1, block))
        sums = fn.matmul(blocks, y.graph.constant(np.tri(block).T, y.dtype)).reshape((x.size // length, -1, block))
        if length > block:
            sums = sums + fn.pad_axis(fn.slice_axis(sums, 2, -1, None), 1, 1, -1).apply("CumSum", axis=1)
        return fn.slice_axis(sums.reshape((*x.shape[:-1], -1)), -1, 0, length)

    return fn.along(y.inputs[0], axis, of_rows)


@rules("Equal")
def look_beyond_fp16_for_infinity(y: Tensor) -> Tensor | None:
    """A float32 infinity becomes the largest number that the HTP has, which is not fp16's infinity."""
    x, other = y.inputs
    if x.dtype == FLOAT16 or other.scalar not in (math.inf, -math.inf):
        return None
    return fn.broadcast_to(x > FP16_MAX if other.scalar == math.inf else x < -FP16_MAX, y.shape)
