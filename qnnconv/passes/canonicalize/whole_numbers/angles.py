"""Exact range reduction for Sin and Cos of position * frequency. In fp16 an angle of 1000 can be 0.25 off."""

import math

import numpy as np

from qnnconv.graph import Array, Tensor, Trait
from qnnconv.graph import functions as fn
from qnnconv.graph.analysis import propagate
from qnnconv.graph.ranges import Bounds
from qnnconv.graph.rewrite import Rules
from qnnconv.graph.types import INT32
from qnnconv.passes.canonicalize.whole_numbers.inputs import truncated_input
from qnnconv.passes.canonicalize.whole_numbers.whole import Integers, is_wide_float

ACCURATE_ANGLE = 8  # fp16 holds a smaller one to 0.002
MAX_TIME_STEPS = 64  # a float input this small is taken for time steps, and a larger one for a signal
TURN = 2**21  # int32 holds the sum of three digits' angles in these units
MAX_FACTORS = 8  # constant ones that are gathered into one frequency
BASE = 255  # not a power of two, by which the HTP would divide with a shift


def rules(integers: Integers, bounds: Bounds) -> Rules:
    found = Rules()
    reduced: dict[Tensor, Tensor | None] = {}  # each angle less its whole turns, if those can be taken off exactly

    @found("Sin", "Cos")
    def take_off_whole_turns(y: Tensor) -> Tensor | None:
        """Sin(position * frequency) -> Sin(position * frequency mod 2π), with the remainder computed in int32."""
        angle = propagate(y.inputs[0], reduced, reduce, _parts)
        return None if angle is None else y.with_inputs(angle)

    def reduce(angle: Tensor) -> Tensor | None:
        if not is_wide_float(angle):
            return None
        if parts := {x: part for x in _parts(angle) if (part := reduced[x]) is not None}:
            return angle.with_inputs(*(parts.get(x, x) for x in angle.inputs))
        position, frequency = _as_product(angle)
        if (whole := integers(position)) is not None:
            if position.is_constant or bounds.magnitude(whole) * np.abs(frequency).max() <= ACCURATE_ANGLE:
                return None
            return _within_a_turn(whole, frequency).cast(angle.dtype)
        if position.size <= MAX_TIME_STEPS and (whole := truncated_input(position)) is not None:
            fraction = fn.clip(position - whole.cast(position.dtype), -1, 1)
            return _within_a_turn(whole, frequency).cast(angle.dtype) + fraction * frequency
        return None

    return found


def _parts(angle: Tensor) -> list[Tensor]:
    """The inputs from which whole turns can be taken off one by one."""
    return [x for x in angle.inputs if x.is_float and angle.is_a(Trait.RESHUFFLE, "Concat", "Add", "Sub", "Cast")]


def _as_product(angle: Tensor) -> tuple[Tensor, Array]:
    """A tensor, and the constant that multiplies it to give `angle`."""
    frequency = np.ones((), np.float64)
    for _ in range(MAX_FACTORS):
        match angle:
            case Tensor("Mul" | "Div", [x, factor]) if factor.is_constant:
                frequency = frequency * factor.value.astype(np.float64) ** (1 if angle.op == "Mul" else -1)
            case Tensor("MatMul", [a, b]) if a.shape[-1] == 1 and not angle.params and a.is_constant != b.is_constant:
                factor, x = (a, b) if a.is_constant else (b, a)
                frequency = frequency * factor.value
            case _:
                break
        angle = x
    return angle, frequency


def _within_a_turn(position: Tensor, frequency: Array) -> Tensor:
    """Each digit of the position turns by its own fraction of a turn, and the fractions add up in int32."""
    middle = position / BASE
    high = middle / BASE
    total = fn.full(position, (), 0)
    for place, digit in enumerate((position - middle * BASE, middle - high * BASE, high)):
        turns = np.nan_to_num(frequency * BASE**place / math.tau)
        total = total + digit * position.graph.constant(np.rint((turns - np.rint(turns)) * TURN), INT32)
    total = total.apply("Rem", TURN)
    centred = total - total / (TURN // 2 + 1) * TURN
    return (centred / BASE).cast(np.float32) * (BASE * math.tau / TURN)
