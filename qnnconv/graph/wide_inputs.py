"""Reading more than fp16's 11 bits of a float32 input.

Only two ops see such an input before it is rounded: a Cast to int32, which gives its whole part, and a Quantize, which
gives a window of 16 bits with any step and at any distance from zero. Windows side by side give more bits.
"""

import functools
import math

from qnnconv.graph.integers import EXACT_IN_FLOAT32
from qnnconv.graph.ops.quantized import WINDOW_STEPS
from qnnconv.graph.tensor import Tensor
from qnnconv.graph.types import FLOAT32


def is_wide_input(x: Tensor) -> bool:
    """Whether it is a float32 input as it enters the graph."""
    return x.op == "CastIn" and x.inputs[0].dtype == FLOAT32


def finest_bits(low: float, high: float, windows: int = 1) -> int:
    """The most bits after the point with which this many windows cover a range, and which float32 has there."""
    by_windows = (windows * WINDOW_STEPS - 2) / max(high - low, 1e-30)  # each end is rounded outwards
    by_float32 = EXACT_IN_FLOAT32 / max(abs(low), abs(high), 1e-30)
    return math.floor(math.log2(min(by_windows, by_float32)))


def fixed_point(x: Tensor, low: float, high: float, bits: int) -> Tensor:
    """round(x * 2**bits) in int32, for a wide input. It saturates at `low` and `high`, or a little beyond them.

    Each window costs four or five ops over the whole input, so take `bits` from `finest_bits`.
    """
    first, last = math.floor(low * 2.0**bits), math.ceil(high * 2.0**bits)
    count = max(math.ceil((last - first) / WINDOW_STEPS), 1)
    first -= (count * WINDOW_STEPS - (last - first)) // 2
    starts = range(first, first + count * WINDOW_STEPS, WINDOW_STEPS)
    with x.graph.at(x.graph.origin or x.origin):
        windows = [x.inputs[0].apply("InputWindow", start=start, bits=bits) for start in starts]
        return functools.reduce(Tensor.__add__, windows) + first
