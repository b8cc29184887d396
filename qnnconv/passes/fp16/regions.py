"""Computing the region of a graph that leads to one op in two fp16 halves."""

import functools
import math
from collections.abc import Callable, Container

from qnnconv.graph import Tensor, Trait
from qnnconv.graph import functions as fn
from qnnconv.graph.analysis import propagate
from qnnconv.graph.errata import barrier
from qnnconv.graph.ranges import Bounds
from qnnconv.passes.fp16.halves import Halves, accurate, halved
from qnnconv.passes.fp16.wide_range import TOP, Wide

Read = Callable[[Tensor], Halves]  # gives the halves of a tensor at which a region begins


def in_halves(y: Tensor, inside: Container[Tensor], read: Read, at_any_size: bool) -> Tensor:
    """A more accurate `y`. With `at_any_size`, sums and products of its sources are scaled at run time to fit fp16."""
    degrees, sources = _degrees(y, inside) if at_any_size and y in inside else ({}, [])
    exponent = _exponent(degrees, sources) if sources else None
    known: dict[Tensor, Halves] = {}

    def operands(x: Tensor) -> list[Tensor]:
        goes_on = x in inside and (exponent is None or x not in sources)
        return [each for each in x.inputs if each.is_float and goes_on]

    def derive(x: Tensor) -> Halves:
        if operands(x):
            with x.graph.at(x.origin):
                return halved(x, known.__getitem__)
        source = read(x)
        if x.is_constant:
            return source
        if exponent is None:  # the barrier keeps the region apart from the model's own ops, which may be replaced
            return source._replace(high=barrier(x)) if source.high is x else source
        return Halves(*(part if part.is_constant else Wide(part, -exponent).narrow() for part in source))

    result = accurate(y, lambda x: propagate(x, known, derive, operands))
    if exponent is None:
        return result
    # The range check looks no further back than a Cast, and would take the tiny low halves for a loss of range.
    return Wide(result.apply("Cast", dtype=result.dtype), exponent * degrees[y]).narrow()


def can_scale(y: Tensor, inside: Container[Tensor]) -> bool:
    """Whether scaling its sources only scales `y`, so that one factor brings the whole region within fp16."""
    return y in inside and bool(_degrees(y, inside)[1])


def _degrees(end: Tensor, inside: Container[Tensor]) -> tuple[dict[Tensor, int], list[Tensor]]:
    """The power by which each tensor grows with the sources, and those: the nearest tensors that are no polynomials."""
    degrees, sources = dict[Tensor, int](), set[Tensor]()

    def terms(y: Tensor) -> list[Tensor]:
        return [x for x in y.inputs if x.is_float and y in inside and not (x.is_constant and not x.value.any())]

    def derive(y: Tensor) -> int:
        found = [degrees[x] for x in terms(y)]
        if y.is_constant:
            return 0
        if found and y.is_a(Trait.PRODUCT, "Mul") and len(found) == 2:
            return sum(found)
        if len(set(found)) == 1 and y.is_a(Trait.HOMOGENEOUS) and not y.params.get("pad_constant_value"):
            return found[0]
        sources.add(y)
        return 1

    propagate(end, degrees, derive, terms)
    reached: dict[Tensor, int] = {}
    propagate(end, reached, degrees.__getitem__, lambda y: [] if y in sources else terms(y))
    return reached, [] if end in sources else [x for x in reached if x in sources]


def _exponent(degrees: dict[Tensor, int], sources: list[Tensor]) -> Tensor | None:
    """The power of two by which the sources are divided, so that no tensor can overflow. None if none is safe."""
    bounds = Bounds(given=dict.fromkeys(sources, (-1, 1)))
    tops = [(TOP - math.log2(bounds.magnitude(y) or 1)) / degree for y, degree in degrees.items() if degree]
    if min(tops) < -TOP / 2:
        return None
    peaks = (fn.reduce("ReduceMax", x.apply("Abs"), range(x.rank), keep=False) for x in sources)
    peak = functools.reduce(lambda a, b: a.apply("Max", b), peaks)
    return Wide.of(peak).shared([], math.floor(min(tops))).exponent
