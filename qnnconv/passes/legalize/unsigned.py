"""uint32, held as the int32 with the same bits."""

import numpy as np

from qnnconv.graph import Tensor
from qnnconv.graph import functions as fn
from qnnconv.graph.integers import INT32_MIN, floor_divide, floor_mod
from qnnconv.graph.rewrite import Rules
from qnnconv.graph.types import INT32

BASE = 2**16
_ORDERING = ("Less", "LessEqual", "Greater", "GreaterEqual", "ArgMax", "ArgMin", "Max", "Min", "ReduceMax", "ReduceMin")

rules = Rules()


@rules(*_ORDERING, "Add", "Sub", "Neg", "ReduceSum", "CumSum", "Mul", "Div", "Rem", "Abs", "Sign")
def compute_on_signed_bits(y: Tensor) -> Tensor | None:
    """f(uint32) -> int32 ops that give the same bits. int32 saturates, so sums and products go by 16-bit digits."""
    if y.inputs[0].dtype != np.uint32:
        return None
    bits = [x.cast(INT32) for x in y.inputs]
    match y.op:
        case "Add" | "Sub" | "Neg" | "ReduceSum" | "CumSum":
            return _from_digits(*(y.with_inputs(*digits) for digits in zip(*map(_digits, bits)))).cast(y.dtype)
        case "Mul":
            return _product(*bits).cast(y.dtype)
        case "Div" | "Rem":
            return _divide(y.op, *bits).cast(y.dtype)
        case "Abs":
            return y.inputs[0]
        case "Sign":
            return bits[0].cast(bool).cast(y.dtype)
    result = y.with_inputs(*map(_in_signed_order, bits))
    return _in_signed_order(result).cast(y.dtype) if y.dtype == np.uint32 else result


def _in_signed_order(x: Tensor) -> Tensor:
    """Flips the top bit, so that signed comparisons give the unsigned order."""
    return fn.where(x < 0, x - INT32_MIN, x + INT32_MIN)


def _low_digit(x: Tensor) -> Tensor:
    """Digits are signed, so that int32 holds their products."""
    digit = floor_mod(x, BASE)
    return fn.where(digit >= BASE // 2, digit - BASE, digit)


def _digits(x: Tensor) -> tuple[Tensor, Tensor]:
    low = _low_digit(x)
    return low, floor_divide(x, BASE) + (low < 0).cast(INT32)


def _from_digits(low: Tensor, high: Tensor) -> Tensor:
    return _low_digit(high + floor_divide(low, BASE)) * BASE + floor_mod(low, BASE)


def _product(a: Tensor, b: Tensor) -> Tensor:
    (low_a, high_a), (low_b, high_b) = _digits(a), _digits(b)
    return _from_digits(low_a * low_b, floor_mod(low_a * high_b, BASE) + floor_mod(high_a * low_b, BASE))


def _difference(a: Tensor, b: Tensor) -> Tensor:
    return _from_digits(*(first - second for first, second in zip(_digits(a), _digits(b))))


def _divide(op: str, a: Tensor, b: Tensor) -> Tensor:
    """Half the dividend fits int32. Twice its quotient is the quotient, or one short."""
    half = floor_divide(a, 2)
    half = fn.where(a < 0, half - INT32_MIN, half)
    even = _product(fn.where(b < 0, 0, half / b), fn.full(a, (), 2))
    rest = _difference(a, _product(even, b))
    short = _in_signed_order(rest) >= _in_signed_order(b)
    return even + short.cast(INT32) if op == "Div" else fn.where(short, _difference(rest, b), rest)
