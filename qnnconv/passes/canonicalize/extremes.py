"""Reordering sums, factors and epsilons that would overflow or underflow fp16 although their results fit."""

import math

import numpy as np

from qnnconv.graph import Tensor, Trait
from qnnconv.graph import functions as fn
from qnnconv.graph.ops import OPS
from qnnconv.graph.rewrite import Rules
from qnnconv.graph.types import FP16_MAX, FP16_SMALLEST_NORMAL
from qnnconv.passes.canonicalize.squares import floor_of, unspread

MAX_DIVISOR = 2.0**14  # the HTP multiplies by the reciprocal, which it makes 0 below the normal range
MIN_DIVISOR = 2.0**-16  # the reciprocal of a smaller one stays at 65536
_STEP_DOWN, _STEP_UP = 1 / 8, 1024  # what an unforeseeable divisor is multiplied by, near either limit
MAX_ADDEND = 49152.0  # three quarters of fp16's range, which leaves room for what it is added to
_LONG_SUM = 16  # values; a shorter sum is left as it is
_LOST_EPSILON = 2.0**-20  # fp16 keeps at most 4 bits of a smaller number

rules = Rules()
divisions = Rules()  # run by legalization, so that the overflow check and calibration see the model's own numbers


@rules("Mul")
def average_instead_of_summing(y: Tensor) -> Tensor | None:
    """ReduceSum(x) * c -> ReduceMean(x) * (c * n), for |c| < 1. The HTP's mean does not overflow as its sum does."""
    summed, factor = y.inputs
    if not (y.is_float and factor.scalar and abs(factor.scalar) < 1) or (found := _as_mean(summed)) is None:
        return None
    mean, count = found
    return mean if math.isclose(factor.scalar * count, 1, rel_tol=1e-6) else mean * (factor * count)


@rules("Div")
def divide_means_instead_of_sums(y: Tensor) -> Tensor | None:
    """ReduceSum(x) / count -> ReduceMean(x) / (count / n), as when the tokens that a mask keeps are pooled."""
    summed, divisor = y.inputs
    if not y.is_float or not _is_count(divisor) or (found := _as_mean(summed)) is None:
        return None
    mean, count = found
    return mean / (unspread(divisor) * (1 / count)) if count >= _LONG_SUM and mean.shape == y.shape else None


@rules("Mul")
def multiply_in_two_steps(y: Tensor) -> Tensor | None:
    """x * c -> x * s * (c / s), where fp16 cannot hold c, and s is a power of two near its root."""
    x, factor = y.inputs
    if not (y.is_float and factor.is_constant and factor.size <= max(y.shape, default=1)):
        return None
    sizes = np.abs(factor.value[factor.value != 0])
    if not sizes.size or FP16_SMALLEST_NORMAL <= sizes.max() <= FP16_MAX or not 2.0**-27 < sizes.max() < 2.0**27:
        return None
    step = 2.0 ** round(math.log2(sizes.max()) / 2)
    return x * step * (factor / step)


@rules("Log", "Rsqrt", "Pow")
def keep_tiny_epsilon(y: Tensor) -> Tensor | None:
    """f(x + epsilon) -> Select(x <= 0, f(epsilon), f(x + epsilon)), where fp16 would round epsilon to about 0."""
    padded, *others = y.inputs
    if padded.op == "Add":
        x, epsilon = padded.inputs[0], padded.inputs[1].scalar
    else:
        x, epsilon = floor_of(padded) or (padded, None)
    if not (y.is_float and epsilon and 0 < epsilon < _LOST_EPSILON) or any(each.scalar is None for each in others):
        return None
    at_zero = float(OPS[y.op].evaluate(np.float64(epsilon), *(each.scalar for each in others)))
    if not FP16_SMALLEST_NORMAL < abs(at_zero) <= FP16_MAX or x.shape != y.shape:
        return None
    empty = x <= 0
    if (
        y.op == "Log" and padded.op != "Add"
    ):  # a floor is far cheaper on the logarithm than on values scaled at run time
        return fn.where(empty, at_zero, y.with_inputs(fn.where(empty, 1, x)).apply("Max", at_zero))
    return fn.where(empty, at_zero, y.with_inputs(fn.where(empty, 1, padded), *others))


@divisions("Div")
def bring_divisor_within_range(y: Tensor) -> Tensor | None:
    """x / d -> (x * s) / (d * s), where a power of two s, chosen at run time, brings d within the HTP's range.
    Only for the divisors whose size no sample can foretell: inputs, and sums that grow with their length."""
    x, divisor = y.inputs[0], unspread(y.inputs[1])
    if not y.is_float or not _is_unforeseeable(divisor):
        return None
    size = divisor.apply("Abs")
    raised = fn.where(size < FP16_SMALLEST_NORMAL, _STEP_UP, fn.full(divisor, (), 1))
    step = fn.where(size > MAX_DIVISOR / 2, _STEP_DOWN, raised)
    return fn.broadcast_to(x * step / (divisor * step), y.shape)


def divisor_limits(divisor: Tensor) -> tuple[float, float]:
    """The magnitudes between which the binary divides correctly by this tensor."""
    if _is_unforeseeable(unspread(divisor)):
        return MIN_DIVISOR / _STEP_UP, MAX_DIVISOR / _STEP_DOWN
    return MIN_DIVISOR, MAX_DIVISOR


def _is_unforeseeable(divisor: Tensor) -> bool:
    return _unguarded(divisor, "Slice", "Abs", "Cast").op in ("CastIn", "ReduceSum")


@divisions("Add", "Sub")
def add_only_finite_constants(y: Tensor) -> Tensor | None:
    """x + c -> x + (±MAX_ADDEND), where c is beyond fp16. The HTP's sum with an infinity can be any number."""
    operands = tuple(map(_finite, y.inputs))
    return None if operands == y.inputs else y.with_inputs(*operands)


def _finite(x: Tensor, depth: int = 4) -> Tensor:
    if x.is_constant and x.is_float and x.encoding is None and np.abs(value := x.value).max() > FP16_MAX:
        return x.graph.constant(np.where(abs(value) > FP16_MAX, np.copysign(MAX_ADDEND, value), value), x.dtype)
    if depth and x.is_float and x.is_a(Trait.RESHUFFLE, "Select", "Mul", "Neg"):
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
    x = _unguarded(x, "Tile", "ReduceSum")
    return x.op == "Cast" and not x.inputs[0].is_float


def _unguarded(divisor: Tensor, *also: str) -> Tensor:
    """A divisor before the floors and epsilons that keep it from zero, and before views and these other ops."""
    x = divisor
    while x.is_a(Trait.VIEW, "Relu", "Clip", *also) or (x.op in ("Add", "Max") and x.inputs[1].is_constant):
        x = x.inputs[0]
    return x
