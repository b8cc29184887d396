"""Integer arithmetic that builders and passes share. The HTP's int32 saturates, so none of it relies on wrapping."""

import re

import numpy as np

from qnnconv.graph import functions as fn
from qnnconv.graph.tensor import Operand, Tensor
from qnnconv.graph.types import BOOL, DType, is_float

INT32_MIN, INT32_MAX = -(2**31), 2**31 - 1
EXACT_IN_FP16, EXACT_IN_FLOAT32 = 2**11, 2**24  # every whole number up to these


def is_integer(dtype: DType) -> bool:
    return dtype != BOOL and dtype.kind != "O" and not is_float(dtype)


def bits_of(dtype: DType) -> int:
    return int(re.findall(r"\d+", dtype.name)[0])  # numpy gives int4 and int2 a whole byte


def is_narrow(dtype: DType) -> bool:
    return is_integer(dtype) and dtype.itemsize < 4


def is_wide_integer(dtype: DType) -> bool:
    return is_integer(dtype) and dtype.itemsize == 8


def integer_range(dtype: DType) -> tuple[int, int]:
    count = 1 << bits_of(dtype)
    return (0, count - 1) if dtype.name.startswith("u") else (-count // 2, count // 2 - 1)


def floor_mod(a: Tensor, b: Operand) -> Tensor:
    """The remainder with the divisor's sign, of integers or floats."""
    remainder = a.apply("Rem", b)
    return fn.where(_against_sign(remainder, b), remainder + b, remainder)


def floor_divide(a: Tensor, b: Operand) -> Tensor:
    return a / b - _against_sign(a.apply("Rem", b), b).cast(a.dtype)


def _against_sign(remainder: Tensor, divisor: Operand) -> Tensor:
    divisor = divisor if isinstance(divisor, Tensor) else remainder.graph.constant(divisor, remainder.dtype)
    if divisor.is_constant and np.all(divisor.value > 0):
        return remainder < 0
    return remainder.apply("Sign") * divisor.apply("Sign") < 0
