"""Exact range reduction for Sin and Cos. In fp16 an angle of 1000 can be 0.25 off."""

import math
from collections.abc import Callable

from qnnconv.graph import Tensor, Trait
from qnnconv.graph import functions as fn
from qnnconv.graph.analysis import propagate
from qnnconv.graph.exact_formulas import ACCURATE_IN_FP16, TOLERANCE, ExactFormulas
from qnnconv.graph.fixed_point import Sum
from qnnconv.graph.rewrite import Rules
from qnnconv.graph.types import FLOAT32

TURN_BITS = 21  # of the fraction of a turn; each digit of a position then adds an error of at most 0.0004
_COARSER = 255  # brings a turn within fp16's range; not a power of two, by which the HTP would divide with a shift
# Reducing this many angles, or this many products of positions and frequencies, costs too little to think about.
_FEW_ANGLES, _FEW_PRODUCTS = 64, 2**16


def rules(formulas: ExactFormulas, is_wanted: Callable[[Tensor, Sum], bool]) -> Rules:
    found = Rules()
    reduced: dict[Tensor, Tensor | None] = {}  # each angle less its whole turns, if those are taken off

    @found("Sin", "Cos")
    def take_off_whole_turns(y: Tensor) -> Tensor | None:
        """Sin(formula) -> Sin(formula mod 2π), with the remainder computed in int32 fixed point."""
        angle = propagate(y.inputs[0], reduced, reduce, _parts)
        return None if angle is None else y.with_inputs(angle)

    def reduce(angle: Tensor) -> Tensor | None:
        if _parts(angle):
            parts = {x: part for x in angle.inputs if (part := reduced[x]) is not None}
            return angle.with_inputs(*(parts.get(x, x) for x in angle.inputs)) if parts else None
        exact = None if angle.is_constant else formulas(angle, 1)
        if exact is None or exact.exact_reach <= ACCURATE_IN_FP16 or not is_wanted(angle, exact):
            return None
        result = _within_a_turn(exact).cast(angle.dtype)
        # A float input may be tiny, and then fp16 has more digits of it than fixed point.
        if exact.slack and not _follows_running_sum(angle):
            result = fn.where((angle - result).apply("Abs") < TOLERANCE / 2, angle, result)
        return fn.broadcast_to(result, angle.shape)

    return found


def is_surely_wanted(angle: Tensor, exact: Sum) -> bool:
    """Whether it is of a kind that gets large, or is cheap to reduce. For the others, sample inputs decide."""
    of_integers = not (exact.slack or exact.has_floats)
    is_outer_product = sum(x.size for x, _, _ in exact.terms if not x.is_float) <= angle.size
    if of_integers or angle.size <= (_FEW_PRODUCTS if is_outer_product else _FEW_ANGLES):
        return True
    return _follows_running_sum(angle)


def _follows_running_sum(angle: Tensor) -> bool:
    return any(x.op == "CumSum" for x in angle.graph.order([angle]))


def _parts(angle: Tensor) -> tuple[Tensor, ...]:
    """The inputs from which whole turns can be taken off one by one."""
    return angle.inputs if angle.is_a(Trait.RESHUFFLE, "Concat", "Cast") and angle.inputs[0].is_float else ()


def _within_a_turn(angle: Sum) -> Tensor:
    """Terms that only fp16 knows gain nothing from int32, and are added afterwards."""
    exact, floats = angle.apart_from_floats()
    _, steps = exact.scaled(1 / math.tau).split(TURN_BITS)
    turn = 2**TURN_BITS
    centred = steps - steps / (turn // 2 + 1) * turn
    result = (centred / _COARSER).cast(FLOAT32) * (_COARSER * math.tau / turn)
    for x, factor, _ in floats:
        result = result + x.cast(FLOAT32) * factor
    return result
