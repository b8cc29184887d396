"""Sums, factors and epsilons that leave fp16's range although the results that they serve do not."""

import math

import numpy as np

from qnnconv.graph import Tensor
from qnnconv.graph import functions as fn
from qnnconv.graph.ops import OPS
from qnnconv.graph.rewrite import Rules
from qnnconv.graph.types import FP16_MAX
from qnnconv.passes.canonicalize.squares import floor_of, unspread

SMALLEST_NORMAL = 2.0**-14  # of fp16; below it digits are lost
MAX_DIVISOR = 2.0**14  # the HTP multiplies by the reciprocal, which it makes 0 below the normal range
MAX_ADDEND = 49152.0
_LONG_SUM = 16
_LOST_EPSILON = 2.0**-20

rules = Rules()
divisions = Rules()  # for lowering: quantized ops are left alone, and the overflow guard sees the model's own numbers


@rules("Mul")
def average_instead_of_summing(y: Tensor) -> Tensor | None:
    """The HTP's ReduceMean does not overflow where its sum would."""
    summed, factor = y.inputs
    if not (y.is_float and factor.scalar and abs(factor.scalar) < 1) or (found := _as_mean(summed)) is None:
        return None
    mean, count = found
    return mean if math.isclose(factor.scalar * count, 1, rel_tol=1e-6) else mean * (factor * count)


@rules("Div")
def divide_means_instead_of_sums(y: Tensor) -> Tensor | None:
    """As in pooling the tokens that a mask keeps."""
    summed, divisor = y.inputs
    if not y.is_float or not _is_count(divisor) or (found := _as_mean(summed)) is None:
        return None
    mean, count = found
    return mean / (unspread(divisor) * (1 / count)) if count >= _LONG_SUM and mean.shape == y.shape else None


@rules("Mul")
def multiply_in_two_steps(y: Tensor) -> Tensor | None:
    x, factor = y.inputs
    if not (y.is_float and factor.is_constant and factor.size <= max(y.shape, default=1)):
        return None
    sizes = np.abs(factor.value[factor.value != 0])
    if not sizes.size or SMALLEST_NORMAL <= sizes.max() <= FP16_MAX or not 2.0**-27 < sizes.max() < 2.0**27:
        return None
    step = 2.0 ** round(math.log2(sizes.max()) / 2)
    return x * step * (factor / step)


@rules("Log", "Rsqrt", "Pow")
def keep_tiny_epsilon(y: Tensor) -> Tensor | None:
    """fp16 rounds the epsilon to 0, or nearly. That only shows where nothing is added to it."""
    padded, *others = y.inputs
    x, epsilon = (padded.inputs[0], padded.inputs[1].scalar) if padded.op == "Add" else floor_of(padded) or (y, None)
    if not (y.is_float and epsilon and 0 < epsilon < _LOST_EPSILON) or any(each.scalar is None for each in others):
        return None
    at_zero = float(OPS[y.op].evaluate(epsilon, *(each.scalar for each in others)))
    if not SMALLEST_NORMAL < abs(at_zero) <= FP16_MAX or x.shape != y.shape:
        return None
    empty = x <= 0
    return fn.where(empty, at_zero, y.with_inputs(fn.where(empty, 1, padded), *others))


@divisions("Div")
def bring_divisor_within_range(y: Tensor) -> Tensor | None:
    """For the divisors whose size no trial run can foretell: inputs, and sums that grow with their length."""
    x, divisor = y.inputs[0], unspread(y.inputs[1])
    source = divisor
    while source.op in ("Reshape", "Transpose", "Slice", "Abs", "Cast", "Relu", "Clip") or (
        source.op in ("Add", "Max") and source.inputs[1].is_constant
    ):
        source = source.inputs[0]
    if not y.is_float or source.op not in ("CastIn", "ReduceSum"):
        return None
    size, one = divisor.apply("Abs"), fn.full(divisor, (), 1)
    step = fn.where(size > MAX_DIVISOR / 2, 1 / 8, fn.where(size < SMALLEST_NORMAL, 1024, one))
    return fn.broadcast_to(x * step / (divisor * step), y.shape)


@divisions("Add", "Sub")
def add_only_finite_constants(y: Tensor) -> Tensor | None:
    """For masks outside attention. The HTP's sum with an infinity can be any number."""
    return y.with_inputs(*operands) if y.is_float and (operands := tuple(map(_finite, y.inputs))) != y.inputs else None


def _finite(x: Tensor, depth: int = 4) -> Tensor:
    if x.is_constant and x.is_float and x.encoding is None and np.abs(value := x.value).max() > FP16_MAX:
        return x.graph.constant(np.where(abs(value) > FP16_MAX, np.copysign(MAX_ADDEND, value), value), x.dtype)
    if depth and x.is_float and x.op in ("Select", "Mul", "Neg", "Reshape", "Transpose", "Tile", "Slice"):
        operands = tuple(_finite(each, depth - 1) for each in x.inputs)
        return x if operands == x.inputs else x.with_inputs(*operands)
    return x


def _as_mean(y: Tensor) -> tuple[Tensor, int] | None:
    """For a sum, the mean in the same shape, and how many values it is over."""
    summed = y.inputs[0] if y.op == "Reshape" else y
    if summed.op != "ReduceSum":
        return None
    (x,) = summed.inputs
    return x.apply("ReduceMean", **summed.params).reshape(y.shape), x.size // summed.size


def _is_count(x: Tensor) -> bool:
    """Whether it is made of whole numbers, such as the sum of a mask."""
    while x.op in ("Reshape", "Transpose", "Tile", "ReduceSum", "Relu", "Clip") or (
        x.op in ("Add", "Max") and x.inputs[1].is_constant
    ):
        x = x.inputs[0]
    return x.op == "Cast" and not x.inputs[0].is_float
