"""Real numbers with more digits than fp16 has, as sums of int32 tensors times constants.

Adding, scaling and moving such sums rounds nothing. Only `Sum.split` does, when it evaluates one in int32.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from qnnconv.graph import Array, Graph, Shape, Tensor
from qnnconv.graph import functions as fn
from qnnconv.graph.integers import EXACT_IN_FLOAT32, INT32_MAX, floor_divide
from qnnconv.graph.types import FP16_MAX, INT32

FRACTION_BITS = 20  # that are taken from an fp16 value, ten at a time
_PRODUCT_BITS = 28  # of a digit times its share, so that int32 holds the sum of several
_FINE_BITS = 24  # as many as float32 has
_HALF_WORD = 2**15 - 1  # int32 holds the product of two such digits


class Term(NamedTuple):
    tensor: Tensor  # int32, or a float that is only known as well as fp16 holds it
    factor: Array  # float64; like the tensor it has the sum's rank, and broadcasts to its shape
    reach: float  # the tensor's largest magnitude

    def digits(self, largest: float, may_stay: Callable[[Term], bool] = lambda term: False) -> Iterator[Term]:
        """Terms that add up to this one. None has a reach above `largest`, unless it may stay as it is."""
        base = int(largest) - 1 | 1  # odd, since the HTP would divide by a power of two with a shift
        x, factor, reach = self
        while reach > largest and not may_stay(Term(x, factor, reach)):
            high = x / base
            yield Term(x - high * base, factor, base - 1)
            x, factor, reach = high, factor * base, reach // base
        yield Term(x, factor, reach)

    def in_integers(self) -> list[Term]:
        if not self.tensor.is_float:
            return [self]
        whole = self.tensor.apply("Digit")
        fraction = Term(fraction_steps(self.tensor - whole), self.factor / 2**FRACTION_BITS, 2**FRACTION_BITS)
        return [Term(whole.cast(INT32), self.factor, 2 * FP16_MAX), fraction]


@dataclass(frozen=True)
class Sum:
    """offset + the sum of tensor * factor."""

    graph: Graph
    terms: tuple[Term, ...]
    offset: Array
    exact_reach: float  # the largest magnitude of the part that is known better than fp16 would hold it
    slack: float = 0  # how far it may be off, for having read float inputs in steps

    @classmethod
    def of(cls, x: Tensor, reach: float = INT32_MAX) -> Sum:
        one = np.ones((1,) * x.rank)
        if x.is_constant:
            return cls(x.graph, (), narrow(x.value.astype(np.float64)), float(np.abs(x.value).max()))
        if x.is_float:
            return cls(x.graph, (Term(x, one, math.inf),), 0 * one, 0)
        reach = min(reach, INT32_MAX)
        return cls(x.graph, (Term(x.cast(INT32), one, reach),), 0 * one, reach)

    @property
    def has_floats(self) -> bool:
        return any(term.tensor.is_float for term in self.terms)

    def apart_from_floats(self) -> tuple[Sum, list[Term]]:
        integers = tuple(term for term in self.terms if not term.tensor.is_float)
        return replace(self, terms=integers), [term for term in self.terms if term.tensor.is_float]

    def __add__(self, other: Sum) -> Sum:
        merged: dict[Tensor, Term] = {}
        for term in (*self.terms, *other.terms):
            same = merged.get(term.tensor)
            merged[term.tensor] = term if same is None else term._replace(factor=term.factor + same.factor)
        reach, slack = self.exact_reach + other.exact_reach, self.slack + other.slack
        return Sum(self.graph, tuple(merged.values()), narrow(self.offset + other.offset), reach, slack)

    def __neg__(self) -> Sum:
        return self.scaled(-1)

    def __sub__(self, other: Sum) -> Sum:
        return self + -other

    def __mul__(self, other: Sum) -> Sum:
        terms = [*self.scaled(other.offset).terms, *other.scaled(self.offset).terms]
        for a, b in itertools.product(self._integer_terms(), other._integer_terms()):
            largest = INT32_MAX if a.reach * b.reach <= INT32_MAX else _HALF_WORD
            for c, d in itertools.product(a.digits(largest), b.digits(largest)):
                terms.append(Term(c.tensor * d.tensor, c.factor * d.factor, c.reach * d.reach))
        reach, slack = self.exact_reach * other.exact_reach, max(self.slack, other.slack)
        return Sum(self.graph, tuple(terms), self.offset * other.offset, reach, slack)

    def scaled(self, factor: Array | float) -> Sum:
        size = float(np.abs(factor).max())
        terms = tuple(term._replace(factor=term.factor * factor) for term in self.terms if size)
        return Sum(self.graph, terms, self.offset * factor, self.exact_reach * size, self.slack * size)

    def shifted(self, amount: float) -> Sum:
        return replace(self, offset=self.offset + amount)

    def moved(self, move: Callable[[Tensor], Tensor]) -> Sum:
        """`move` rearranges any tensor that broadcasts to the sum's shape."""

        def move_array(array: Array) -> Array:
            return narrow(move(Graph().constant(array)).value)

        terms = tuple(Term(move(x), move_array(factor), reach) for x, factor, reach in self.terms)
        return replace(self, terms=terms, offset=move_array(self.offset))

    def uniform_along(self, axis: int) -> Sum:
        """The same values, with constants that do not vary along an axis."""
        if all(array.shape[axis] == 1 for array in (self.offset, *(term.factor for term in self.terms))):
            return self
        whole, fraction = self.split(_FINE_BITS)
        parts = Sum.of(whole) + Sum.of(fraction, 2**_FINE_BITS).scaled(2.0**-_FINE_BITS)
        return replace(self, terms=parts.terms, offset=parts.offset)

    def accumulated(self, axis: int, length: int) -> Sum:
        """The running sums along an axis."""
        steps = replace(self, offset=np.zeros((1,) * self.offset.ndim)).uniform_along(axis)
        terms = [
            Term(spread(x, axis, length).apply("CumSum", axis=axis), factor, reach * length)
            for term in steps._integer_terms()
            for x, factor, reach in term.digits(max(INT32_MAX // length, 3))
        ]
        offset = np.cumsum(self.offset.repeat(length // self.offset.shape[axis], axis), axis)
        reach = (self.exact_reach + FP16_MAX * self.has_floats) * length
        return Sum(self.graph, tuple(terms), narrow(offset), reach, self.slack)

    def split(self, bits: int) -> tuple[Tensor, Tensor]:
        """A whole part, and the rest in steps of 2**-bits. The rest is below 1 in magnitude, and has either sign.

        Each digit of each term adds its own share to both, and is off by at most 2**(28 - 2 * bits).
        """
        unit, largest = 2**bits, 2 ** (_PRODUCT_BITS + 1 - bits) - 1

        def has_exact_share(term: Term) -> bool:
            share = (term.factor - np.rint(term.factor)) * unit
            return bool((share == np.rint(share)).all() and term.reach * np.abs(share).max() <= 2**_PRODUCT_BITS)

        digits = [digit for term in self._integer_terms() for digit in term.digits(largest, has_exact_share)]
        wholes, rests = list[Tensor](), list[Tensor]()
        reach = 0.0
        for x, factor, size in sorted(digits, key=lambda digit: max(digit.tensor.size, digit.factor.size)):
            whole, rest = _whole_and_rest(factor, unit)
            if reach + (added := size * np.abs(rest).max()) > INT32_MAX - unit:
                total = _total(rests)
                wholes, rests, reach = [*wholes, total / unit], [total.apply("Rem", unit)], unit
            wholes += [x * whole] if whole.any() else []
            rests += [x * rest] if rest.any() else []
            reach += added
        whole_offset, rest_offset = (self.graph.constant(each, INT32) for each in _whole_and_rest(self.offset, unit))
        total = _total([*rests, rest_offset])
        return _total([*wholes, whole_offset, total / unit]), total.apply("Rem", unit)

    def floor(self) -> Tensor:
        """In int32. As in float32, a value that is a rounding error below a whole number counts as that number."""
        whole, rest = self.split(_FINE_BITS)
        # The margin is the largest error of `split`, and about half a step of float32 at this magnitude.
        margin = whole.apply("Abs").apply("Min", EXACT_IN_FLOAT32) * 2 / 3 + self._margin()
        return whole + floor_divide(rest + margin, 2**_FINE_BITS)

    def rounded(self, how: str) -> Tensor:
        """What Floor, Ceil, Round or a Cast to integers gives, in int32."""
        if how == "Floor":
            return self.floor()
        if how == "Ceil":
            return 0 - (-self).floor()
        if how == "Round":  # the two differ only at a tie, which goes to the even one
            up, down = self.shifted(0.5).floor(), self.shifted(-0.5).rounded("Ceil")
            return fn.where(up.apply("Rem", 2).apply("Equal", 0), up, down)
        down = self.floor()
        return fn.where(down < 0, self.rounded("Ceil"), down)

    def _margin(self) -> int:
        largest = 2 ** (_PRODUCT_BITS + 1 - _FINE_BITS) - 1
        digits = sum(math.ceil(math.log(max(term.reach, 2), largest)) for term in self._integer_terms())
        return digits * largest // 2 + round(min(self.slack, 2.0**-6) * 2**_FINE_BITS) + 1

    def _integer_terms(self) -> list[Term]:
        return [each for term in self.terms for each in term.in_integers()]


def concatenated(parts: Sequence[Sum], shapes: Sequence[Shape], axis: int) -> Sum:
    """The first terms of all parts are joined into one, then the second ones, and so on."""
    graph = parts[0].graph
    zero = np.zeros((1,) * len(shapes[0]))

    def join(tensors: Iterable[Tensor]) -> Tensor:
        spreads = [spread(x, axis, shape[axis]) for x, shape in zip(tensors, shapes)]
        common = np.max([x.shape for x in spreads], 0)
        common[axis] = 1
        return fn.concat([fn.broadcast_to(x, common.tolist()) for x in spreads], axis)

    def join_arrays(arrays: Iterable[Array]) -> Array:
        return narrow(join(map(Graph().constant, arrays)).value)

    terms = []
    for column in itertools.zip_longest(*(part._integer_terms() for part in parts)):
        factor = next(filter(None, column)).factor
        filler = Term(graph.constant(zero, INT32), factor if factor.size == 1 else zero, 0)
        tensors, factors, reaches = zip(*(term or filler for term in column))
        terms.append(Term(join(tensors), join_arrays(factors), max(reaches)))
    offset = join_arrays(part.offset for part in parts)
    return Sum(graph, tuple(terms), offset, max(p.exact_reach for p in parts), max(p.slack for p in parts))


def fraction_steps(x: Tensor) -> Tensor:
    """x * 2**FRACTION_BITS in int32, for floats from -1 to 1. fp16 computes each step of this exactly."""
    base = 2 ** (FRACTION_BITS // 2)
    high = (x * base).apply("Digit")
    return high.cast(INT32) * base + ((x * base - high) * base).apply("Digit").cast(INT32)


def spread(x: Tensor, axis: int, length: int) -> Tensor:
    """Broadcast along one axis only."""
    return fn.broadcast_to(x, [length if each == axis else 1 for each in range(x.rank)])


def narrow(array: Array) -> Array:
    """With length 1 on the axes along which it only repeats."""
    for axis in range(array.ndim):
        if (array == (first := array.take([0], axis))).all():
            array = first
    return array


def _whole_and_rest(numbers: Array, unit: int) -> tuple[Array, Array]:
    whole = np.rint(numbers)
    return whole.clip(-INT32_MAX, INT32_MAX), np.rint((numbers - whole) * unit)


def _total(parts: list[Tensor]) -> Tensor:
    return functools.reduce(Tensor.__add__, parts)
