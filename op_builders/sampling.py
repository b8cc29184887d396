"""Reading an image between its pixels, at positions that are only known at run time.

Beyond 1024, fp16 holds no fraction of a pixel at all. So positions are int32, in steps of 1/STEPS of a pixel.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from op_builders.resampling import cubic_far, cubic_near
from qnnconv.graph import DType, Operand, Tensor
from qnnconv.graph import functions as fn
from qnnconv.graph.exact_formulas import TOLERANCE, ExactFormulas
from qnnconv.graph.fixed_point import Sum
from qnnconv.graph.integers import floor_divide

STEPS = 1024
_PIXEL_TOLERANCE = 1 / 128
_SPLIT_BITS = 21  # enough for an error of less than a step
_FAR = 2**30 // STEPS


class Taps(NamedTuple):
    """The pixels to read along one axis, and how much of each. Both are [taps, images, points]."""

    places: Tensor
    weights: Tensor

    def clamped(self, size: int) -> "Taps":
        return Taps(fn.clip(self.places, 0, size - 1), self.weights)

    def zero_outside(self, size: int) -> "Taps":
        places = self.clamped(size).places
        return Taps(places, self.weights * places.apply("Equal", self.places).cast(self.weights.dtype))

    def reflected(self, size: int, align_corners: int) -> "Taps":
        period = max(2 * (size - align_corners), 1)
        _, places = divide(self.places, period)
        return Taps(places.apply("Min", period - 1 + align_corners - places), self.weights)


def to_steps(x: Tensor, scale: float = 1) -> Tensor:
    """The position `x * scale`, which fp16 could not hold."""
    if x.is_constant:
        return (x.cast(np.float64) * (scale * STEPS)).apply("Round").cast(np.int32)
    # The digits of x in base STEPS: its whole part, and one after the point, or two if the scale magnifies them.
    digits: list[Tensor] = []
    for _ in range(2 if scale <= 1 else 3):
        digit = x.apply("Digit")
        digits.append(digit.cast(np.int32))
        x = (x - digit) * STEPS
    high, low = divmod(round(scale * STEPS * STEPS), STEPS)
    fraction = digits[1] * high + sum(digit * (high // STEPS) for digit in digits[2:])
    return digits[0] * high + floor_divide(digits[0] * low + fraction + STEPS // 2, STEPS)


def exact_positions(x: Tensor, scale: float) -> Sum | None:
    """`x` in fixed point, where one unit is `scale` pixels. None if its formula is known no better than in fp16."""
    if x.is_constant:
        return None
    exact = ExactFormulas()(x, scale * TOLERANCE / _PIXEL_TOLERANCE)
    return exact if exact.exact_reach else None


def sum_to_steps(position: Sum) -> Tensor:
    """Positions far outside any image are brought nearer, so that their steps fit int32."""
    whole, rest = position.shifted(0.5 / STEPS).split(_SPLIT_BITS)
    return fn.clip(whole, -_FAR, _FAR) * STEPS + floor_divide(rest, 2**_SPLIT_BITS // STEPS)


def divide(x: Tensor, divisor: Operand) -> tuple[Tensor, Tensor]:
    quotient = floor_divide(x, divisor)
    return quotient, x - quotient * divisor


def interpolate(position: Tensor, mode: str, dtype: DType) -> Taps:
    """`position` is [images, points]."""
    whole, steps = divide(fn.unsqueeze(position, [0]), STEPS)
    if mode == "nearest":  # a tie goes to the even pixel
        rounds_up = steps + divide(whole, 2)[1] > STEPS // 2
        return Taps(whole + rounds_up.cast(whole.dtype), position.graph.constant([[[1]]], dtype))
    past = steps.cast(dtype) * (1 / STEPS)
    weights = [1 - past, past]
    if mode == "cubic":
        near = [cubic_near(distance, -0.75) for distance in (past, 1 - past)]
        weights = [cubic_far(1 + past, -0.75), *near, cubic_far(2 - past, -0.75)]
    reach = len(weights) // 2
    return Taps(whole + np.arange(1 - reach, 1 + reach).reshape(-1, 1, 1), fn.concat(weights, 0))


def sample(pixels: Tensor, axes: Sequence[Taps], images: Tensor | None = None, op: str = "ReduceSum") -> Tensor:
    """[images, points, channels], reduced over the weighted taps. By default the n-th points are of the n-th image."""
    rows = pixels.graph.constant(np.arange(pixels.shape[0]), np.int32) if images is None else images.cast(np.int32)
    rows, weights = rows.reshape((1, -1, 1)), fn.full(pixels, (1, 1, 1), 1)

    def joined(pairs: Tensor) -> Tensor:
        return pairs.reshape((-1, *pairs.shape[2:]))

    for size, taps in zip(pixels.shape[1:-1], axes, strict=True):
        rows = joined(fn.unsqueeze(rows * size, [1]) + taps.places)
        weights = joined(fn.unsqueeze(weights, [1]) * taps.weights)
    table = pixels.reshape((math.prod(pixels.shape[:-1]), -1))
    return fn.reduce(op, fn.take(table, rows, 0) * fn.unsqueeze(weights, [3]), [0], keep=False)
