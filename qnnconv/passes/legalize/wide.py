"""int64 on a chip that has only int32: what does not fit is handled exactly or refused."""

import functools
from collections.abc import Callable

import numpy as np

from qnnconv.errors import Refusal
from qnnconv.graph import Graph, Tensor
from qnnconv.graph import functions as fn
from qnnconv.graph.integers import INT32_MAX, INT32_MIN, is_wide_integer
from qnnconv.graph.ops import OPS, Kind, Trait
from qnnconv.graph.ranges import Bounds, stated_bounds
from qnnconv.graph.rewrite import Rules
from qnnconv.samples.samples import Samples

ORDINARY_INPUT = 2**15  # the size of a token id
_CURE = "Keep the node on the CPU with --cpu-nodes"


def may_wrap(graph: Graph, samples: Samples) -> Callable[[Tensor], bool]:
    """Tells whether constant factors can take a tensor beyond 64 bits, for inputs in their ranges or in int32's."""
    stated, least = functools.cache(lambda: stated_bounds(graph, samples.ranges(graph), INT32_MAX)), Bounds(1)
    return lambda x: least.magnitude(x) * ORDINARY_INPUT > INT32_MAX and stated().magnitude(x) >= 2**63


def rules(bounds: Bounds) -> Rules:
    found = Rules()
    ordinary, least = Bounds(ORDINARY_INPUT), Bounds(1)  # the ranges for inputs of up to these sizes
    hashed: set[Tensor] = set()  # those that constant factors take beyond 32 bits for ordinary inputs

    @found(*Kind)
    def keep_within_32_bits(y: Tensor) -> Tensor | None:
        """f(x, a constant beyond int32) -> f(x, the constant clamped), where that is exact. Refuses overflows."""
        if y.op == "CastOut":
            return None
        for x in y.inputs:
            if x.is_constant and _is_wide(x) and not _fits(bounds(x)):
                return _without_wide_constant(y, x)
        if y.op == "Mul" and _is_wide(y) and y.inputs[1].is_constant and not _fits(least(y)):
            raise Refusal(f"its products reach {least.magnitude(y):.3g}, and the HTP's integers have 32 bits", _CURE)
        if y.op in ("Add", "Sub") and _is_wide(y) and (bounds(y)[0] > INT32_MAX or bounds(y)[1] < INT32_MIN):
            raise Refusal("its results need more than the 32 bits that the HTP's integers have", _CURE)
        widens = y.op == "Cast" and y.inputs[0].dtype == np.uint32 and (y.is_float or _is_wide(y))
        if widens and not _fits(ordinary(y.inputs[0])):
            raise Refusal("its uint32 values may not fit the 32 bits, sign included, of the HTP's integers", _CURE)
        scales_up = y.op == "Mul" and y.inputs[1].is_constant
        overflows = _is_wide(y) and (scales_up or hashed.intersection(y.inputs)) and not _fits(ordinary(y))
        if overflows and least.magnitude(y) * ORDINARY_INPUT > INT32_MAX:
            hashed.add(y)
        # In a hash, neither the inputs nor the outputs would show that the product between them had overflowed.
        if y.op in ("Div", "Rem", "BitAnd") and y.inputs[0] in hashed:
            reach = f"inputs of up to {ORDINARY_INPUT} make its operand {ordinary.magnitude(y.inputs[0]):.3g}"
            raise Refusal(f"{reach}, and the HTP's integers have 32 bits", _CURE)
        return None

    return found


def _is_wide(x: Tensor) -> bool:
    return is_wide_integer(x.dtype)


def _fits(interval: tuple[float, float]) -> bool:
    return interval[0] >= INT32_MIN and interval[1] <= INT32_MAX


def _without_wide_constant(y: Tensor, constant: Tensor) -> Tensor:
    value = constant.value
    above, below = value > INT32_MAX, value < INT32_MIN
    clamped = y.graph.constant(np.where(above, INT32_MAX, np.where(below, 0, value).astype(np.int64)), np.int64)
    clamped = fn.where(y.graph.constant(below), INT32_MIN, clamped).cast(constant.dtype)
    limited = y.with_inputs(*(clamped if x is constant else x for x in y.inputs))
    if (y.op == "Min" and not below.any()) or (y.op == "Max" and not above.any()):
        return limited
    if y.is_a(Trait.COMPARISON) or (y.op in ("Div", "Rem") and constant is y.inputs[1]):
        # Beside such a constant, every run-time value compares and divides as zero does.
        as_zero = OPS[y.op].run([value if x is constant else value * 0 for x in y.inputs], y.params, y.dtype)
        known = y.inputs[0] if y.op == "Rem" else y.graph.constant(as_zero, y.dtype)
        return fn.where(y.graph.constant(above | below), known, limited)
    raise Refusal(f"its constant {value[above | below][0]} does not fit the 32 bits of the HTP's integers", _CURE)
