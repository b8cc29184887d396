"""Exact quotients and remainders of int64 sums of products that pass 32 bits, such as (a * 20011 + b) mod 1000.

Each operand is split by the divisor first, and the parts are combined so that no step leaves int32.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

from qnnconv.graph import Graph, Tensor, Trait
from qnnconv.graph import functions as fn
from qnnconv.graph.analysis import propagate
from qnnconv.graph.integers import INT32_MAX, floor_divide, floor_mod, is_wide_integer
from qnnconv.graph.ranges import Bounds
from qnnconv.graph.rewrite import Rules, rewrite
from qnnconv.graph.types import INT32, INT64

_MAX_SUMMANDS = 16  # of a ReduceSum that is followed


class Split(NamedTuple):
    """quotient * divisor + remainder, with 0 <= remainder < divisor. A part that nothing reads is never computed."""

    quotient: Tensor  # int64
    remainder: Tensor  # int32


def divide_long_products(graph: Graph, may_wrap: Callable[[Tensor], bool]) -> None:
    """`may_wrap` says which dividends are taken to pass even 64 bits, where the model's own result wraps."""
    bounds = Bounds(INT32_MAX)
    known: dict[int, dict[Tensor, Split]] = {}
    remainders, divisions = Rules(), Rules()

    def sources(x: Tensor) -> tuple[Tensor, ...]:
        short_sum = x.op == "ReduceSum" and x.inputs[0].size <= _MAX_SUMMANDS * x.size
        follows = short_sum or x.is_a(Trait.RESHUFFLE, "Add", "Sub", "Mul", "Neg", "Concat")
        return x.inputs if follows and is_wide_integer(x.dtype) and bounds.magnitude(x) > INT32_MAX else ()

    def is_long_product(x: Tensor, divisor: Tensor, extra: int = 0) -> bool:
        if divisor.scalar is None or not 0 < divisor.scalar + extra <= INT32_MAX or divisor.size > 1:
            return False
        products: dict[Tensor, bool] = {}
        found = propagate(x, products, lambda y: any(y.op == "Mul" or products[z] for z in sources(y)), sources)
        return found and not may_wrap(x)

    def split(x: Tensor, divisor: int) -> Split:
        parts = known.setdefault(divisor, {})
        return propagate(x, parts, lambda y: _combined(y, [parts[z] for z in sources(y)], divisor), sources)

    @remainders("Select", "BitAnd")
    def reduce_factors_first(y: Tensor) -> Tensor | None:
        """(a * c + b) mod m -> ((a mod m) * (c mod m) + b mod m) mod m. A mask of low bits is such a modulus too."""
        match y:
            case Tensor("Select", [_, _, Tensor("Rem", [x, m])]) if is_long_product(x, m) and floor_mod(x, m) is y:
                return split(x, int(m.value.item())).remainder.cast(y.dtype)
            case Tensor("BitAnd", [x, mask]) if is_long_product(x, mask, 1):
                modulus = int(mask.value.item()) + 1
                return split(x, modulus).remainder.cast(y.dtype) if modulus.bit_count() == 1 else None
        return None

    @divisions("Div", "Rem")
    def divide_factors_first(y: Tensor) -> Tensor | None:
        """a * c / d -> a / d * c + a % d * c / d, and likewise for the remainder. Both round towards zero."""
        x, divisor = y.inputs
        if not is_long_product(x, divisor):
            return None
        size = int(divisor.value.item())
        quotient, remainder = split(x, size)
        if bounds(x)[0] >= 0:
            return (quotient if y.op == "Div" else remainder).cast(y.dtype)
        # Only the sign of a quotient is needed for a remainder, and one by a larger divisor may be all that fits.
        signed = quotient if y.op == "Div" or bounds.magnitude(x) / size <= 2**32 else split(x, INT32_MAX).quotient
        rounded_down = ((signed < 0) & (remainder > 0)).cast(INT32)
        return (quotient + rounded_down.cast(INT64) if y.op == "Div" else remainder - rounded_down * size).cast(y.dtype)

    rewrite(graph, remainders, once=True)
    rewrite(graph, divisions, once=True)


def _combined(y: Tensor, parts: list[Split], divisor: int) -> Split:
    if not parts:
        x = y.cast(INT64)
        return Split(floor_divide(x, divisor), _remainder(floor_mod(x, divisor), divisor))
    match y.op:
        case "Add":
            return _sum(parts[0], parts[1], divisor)
        case "Neg":
            return _negated(parts[0], divisor)
        case "Sub":
            return _sum(parts[0], _negated(parts[1], divisor), divisor)
        case "Mul":
            a, b = parts
            carry, remainder = _product(a.remainder, b.remainder, divisor)
            return Split(a.quotient * y.inputs[1].cast(INT64) + a.remainder.cast(INT64) * b.quotient + carry, remainder)
        case "ReduceSum":
            total = parts[0]
            for axis in y.params["axes"]:
                summands = map(Split, *(fn.split(x, axis, [1] * x.shape[axis]) for x in total))
                total = functools.reduce(functools.partial(_sum, divisor=divisor), summands)
            return total
    return Split(*(y.with_inputs(*same_parts) for same_parts in zip(*parts)))


def _remainder(x: Tensor, divisor: int) -> Tensor:
    """The clip changes no value, and tells range analysis so."""
    return fn.clip(x.cast(INT32), 0, divisor - 1)


def _sum(a: Split, b: Split, divisor: int) -> Split:
    excess = a.remainder - (divisor - b.remainder)
    carry = excess >= 0
    remainder = _remainder(fn.where(carry, excess, excess.apply("Min", 0) + divisor), divisor)
    return Split(a.quotient + b.quotient + carry.cast(INT64), remainder)


def _negated(a: Split, divisor: int) -> Split:
    borrow = a.remainder > 0
    return Split(0 - a.quotient - borrow.cast(INT64), _remainder(fn.where(borrow, divisor - a.remainder, 0), divisor))


def _product(a: Tensor, b: Tensor, divisor: int) -> Split:
    """Of two remainders, by long multiplication in a base so small that a digit times a remainder fits."""
    largest = int(b.value.max()) if b.is_constant else divisor - 1
    base = max(INT32_MAX // divisor + 1 >> 1, 2)

    def split(x: Tensor) -> Split:
        return Split((x / divisor).cast(INT64), x.apply("Rem", divisor))

    if largest * (divisor - 1) <= INT32_MAX:
        return split(a * b)
    zero = fn.full(a, (1,) * a.rank, 0)
    total = Split(zero.cast(INT64), zero)
    for place in reversed([base**n for n in range(largest.bit_length()) if base**n <= largest]):
        digit = (b / place).apply("Rem", base)
        if (2 * base - 1) * divisor <= INT32_MAX:
            carry, remainder = split(total.remainder * base + a * digit)
            total = Split(total.quotient * base + carry, remainder)
        else:  # not even twice a remainder and one more fit
            total = _sum(total, total, divisor)
            total = total if digit.scalar == 0 else _sum(total, Split(zero.cast(INT64), a * digit), divisor)
    return total._replace(quotient=fn.clip(total.quotient, 0, divisor - 1))
