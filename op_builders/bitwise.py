"""Ops on the bits of integers."""

import numpy as np

from qnnconv.frontend.builder import OpBuilder, register
from qnnconv.graph import Tensor
from qnnconv.graph import functions as fn
from qnnconv.graph.integers import INT32_MIN, bits_of, floor_divide, floor_mod, integer_range, is_narrow
from qnnconv.graph.types import INT32


@register("BitwiseAnd", "BitwiseOr", "BitwiseXor")
class BitwiseBuilder(OpBuilder):
    def build(self, a: Tensor, b: Tensor) -> Tensor:
        both = a.apply("BitAnd", b)
        if self.node.op_type == "BitwiseAnd":
            return both
        return (a if self.node.op_type == "BitwiseOr" else a - both) + (b - both)  # no bit is in both terms


@register("BitwiseNot")
class BitwiseNotBuilder(OpBuilder):
    """Not of uint64, whose results int32 does not hold."""

    def build(self, x: Tensor) -> Tensor:
        return sum(integer_range(x.dtype)) - x


@register("BitShift")
class BitShiftBuilder(OpBuilder):
    def build(self, x: Tensor, shift: Tensor, *, direction: str) -> Tensor:
        self.require(direction in ("LEFT", "RIGHT"), f"{direction!r} is no direction")
        if x.is_constant and shift.is_constant:
            return self.model.constant((np.left_shift if direction == "LEFT" else np.right_shift)(x.value, shift.value))
        dtype, bits = x.dtype, bits_of(x.dtype)
        x, shift = x.cast(INT32) if is_narrow(dtype) else x, fn.clip(shift.cast(INT32), -1, bits)
        if direction == "RIGHT":
            kept = (shift >= 0) & (shift < (bits if dtype == np.uint32 else min(bits, 31)))
            return fn.where(kept, floor_divide(x, _power_of_two(x, shift)), -(x < 0).cast(x.dtype)).cast(dtype)
        if dtype == INT32:
            shifted = _shift_past_the_sign(x, shift)
        else:
            shifted = x * _power_of_two(x, shift.apply("Min", bits - 1), exact=shift.is_constant)
        return fn.where((shift >= 0) & (shift < bits), shifted, 0).cast(dtype)


def _power_of_two(like: Tensor, exponent: Tensor, exact: bool = False) -> Tensor:
    """Unless it is to be exact, it stops at the highest that 32 bits hold."""
    highest = 31 if like.dtype == np.uint32 else 63 if exact else 30
    powers = like.graph.constant(1 << np.arange(highest + 1, dtype=np.uint64), like.dtype)
    return fn.take(powers, fn.clip(exponent, 0, highest), 0)


def _shift_past_the_sign(x: Tensor, shift: Tensor) -> Tensor:
    """The HTP's product would saturate, so the bits that fall off are taken away first."""
    new_sign = _power_of_two(x, 31 - shift)
    low = floor_mod(x, new_sign) * _power_of_two(x, shift)
    negative = floor_mod(floor_divide(x, new_sign), 2) > 0
    return fn.where(shift > 0, fn.where(negative, low + INT32_MIN, low), x)
