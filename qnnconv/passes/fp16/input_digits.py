"""Float32 inputs and large integers in two fp16 halves."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from qnnconv.graph import Tensor
from qnnconv.graph import functions as fn
from qnnconv.graph.integers import EXACT_IN_FP16
from qnnconv.graph.types import FLOAT32, INT32
from qnnconv.graph.wide_inputs import finest_bits, fixed_point
from qnnconv.passes.fp16.halves import Halves
from qnnconv.passes.fp16.rescaling import Scaled

_HEADROOM = 8  # whole numbers stay exact this far beyond the largest that is expected


class Reading(NamedTuple):
    """A range of an input's values that is read in fixed point."""

    low: float
    high: float
    windows: int

    @property
    def bits(self) -> int:
        return finest_bits(self.low, self.high, self.windows)


def integer_halves(n: Tensor, peak: float, bits: int = 0) -> Halves:
    """n * 2**-bits, for an int32 n. Beyond `peak` it slowly loses its extra digits."""
    shift = max(math.ceil(math.log2(max(peak, 1) / EXACT_IN_FP16)), 0)
    upper = n / 2**shift
    lower = n - upper * 2**shift
    return Halves(Scaled(upper.cast(FLOAT32), shift - bits).at(0), Scaled(lower.cast(FLOAT32), -bits).at(0))


def input_halves(x: Tensor, peak: float, readings: Sequence[Reading] = ()) -> Halves:
    """A wide input. Outside the readings it keeps its whole part, or what fp16 keeps if that is more."""
    result = Halves.of(x)
    if peak > EXACT_IN_FP16:
        whole = x.inputs[0].cast(INT32)  # of the input itself, which no rescaling touches
        result = _chosen(whole.apply("Abs") >= EXACT_IN_FP16, integer_halves(whole, _HEADROOM * peak), result)
    for reading in sorted(readings, key=lambda each: each.bits):
        if reading.bits > 0 or peak > 2**31:
            n = fixed_point(x, reading.low, reading.high, reading.bits)
            first, last = math.ceil(reading.low * 2.0**reading.bits), math.floor(reading.high * 2.0**reading.bits)
            is_better = (n > first) & (n < last)
            if first < EXACT_IN_FP16 and last > -EXACT_IN_FP16:  # near zero fp16 is finer
                is_better &= n.apply("Abs") >= EXACT_IN_FP16
            result = _chosen(is_better, integer_halves(n, max(-first, last), reading.bits), result)
    return result


def _chosen(condition: Tensor, chosen: Halves, otherwise: Halves) -> Halves:
    return Halves(*(fn.where(condition, a, b) for a, b in zip(chosen, otherwise)))
