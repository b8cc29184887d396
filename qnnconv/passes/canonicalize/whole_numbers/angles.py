"""Sin and Cos of a position times a frequency. In fp16 an angle of 1000 is a quarter of a radian off."""

import math
from collections.abc import Iterable

import numpy as np

from qnnconv.graph import Array, Tensor
from qnnconv.graph import functions as fn
from qnnconv.graph.analysis import Derived
from qnnconv.graph.ranges import Bounds
from qnnconv.graph.rewrite import Rules
from qnnconv.graph.types import INT32
from qnnconv.passes.canonicalize.whole_numbers.inputs import truncated_input
from qnnconv.passes.canonicalize.whole_numbers.whole import Integers, is_wide_float

ACCURATE_ANGLE = 8  # fp16 holds a smaller one to 0.002
MAX_TIME_STEPS = 64  # a float input this small is taken for time steps, and a larger one for a signal
TURN = 2**21  # int32 holds the sum of three digits' angles in these units
MAX_FACTORS = 8
BASE = 255  # not a power of two, by which the HTP would divide with a shift
_MOVES = ("Reshape", "Transpose", "Slice", "Tile", "Concat")


class Reduced(Derived[Tensor | None]):
    """An angle less its whole turns, where those can be taken off exactly."""

    def __init__(self, integers: Integers, bounds: Bounds) -> None:
        super().__init__()
        self.integers, self.bounds = integers, bounds

    def sources(self, tensor: Tensor) -> Iterable[Tensor]:
        return (x for x in tensor.inputs if x.is_float and tensor.op in (*_MOVES, "Add", "Sub", "Cast"))

    def derive(self, angle: Tensor) -> Tensor | None:
        if not is_wide_float(angle):
            return None
        if reduced := {x: found for x in self.sources(angle) if (found := self(x)) is not None}:
            return angle.with_inputs(*(reduced.get(x, x) for x in angle.inputs))
        position, frequency = _as_product(angle)
        if (whole := self.integers(position)) is not None:
            if position.is_constant or self.bounds.magnitude(whole) * np.abs(frequency).max() <= ACCURATE_ANGLE:
                return None
            return _within_a_turn(whole, frequency).cast(angle.dtype)
        if position.size <= MAX_TIME_STEPS and (whole := truncated_input(position)) is not None:
            fraction = fn.clip(position - whole.cast(position.dtype), -1, 1)
            return _within_a_turn(whole, frequency).cast(angle.dtype) + fraction * frequency
        return None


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


def rules(integers: Integers, bounds: Bounds) -> Rules:
    found, reduced = Rules(), Reduced(integers, bounds)

    @found("Sin", "Cos")
    def take_off_whole_turns(y: Tensor) -> Tensor | None:
        angle = reduced(y.inputs[0])
        return None if angle is None else y.with_inputs(angle)

    return found
