"""The values beyond which a binary misreads each input. The binary carries them, so that `run` can refuse such values.

A value beyond fp16 saturates. That does no harm if it only goes where its size no longer matters, as a mask does.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from qnnconv.graph import Graph, Kind, Tensor, Trait
from qnnconv.graph.ops.quantized import WINDOW_STEPS
from qnnconv.graph.simulation import CHIP_MAX
from qnnconv.graph.types import BOOL, FP16_MAX
from qnnconv.samples.samples import Samples
from qnnconv.samples.uses import indexes, is_arithmetic, uses

_FLAT_BEYOND = {"Sigmoid": 20, "FineSigmoid": 20, "Tanh": 20, "Atan": 2**11, "Sign": 0}  # to fp16's precision
_TAKES_GREATEST = ("Max", "Relu", "ReduceMax", "PoolMax2d", "ArgMax", "TopK", "Exp", "Softplus", "Elu")
_TAKES_LEAST = ("Min", "ReduceMin", "ArgMin")


class _Saturated(NamedTuple):
    """A tensor that holds `value` where the model has one that is further from zero."""

    tensor: Tensor
    value: float


def mark_input_limits(graph: Graph, samples: Samples) -> None:
    """Call it while tensors still have the model's own types."""
    real = samples.real_ends(graph)
    for x in graph.inputs:
        if x.encoding is None and (x.is_float or x.dtype.itemsize >= 4):
            # The conversion has tried the user's own values, and would have failed if they came out wrong.
            tried = real.get(str(x.name), ())
            low, high = min([-_limit(x, -1), *tried]), max([_limit(x, 1), *tried])
            if math.isfinite(low) or math.isfinite(high):
                graph.input_limits[str(x.name)] = low, high


def _limit(x: Tensor, sign: int) -> float:
    """The greatest value of sign * x that is read rightly."""
    readers = [y for y, _ in uses(x, _passes_whole_value)]
    limits = [_fp16_limit(y, sign) for y in readers if y.is_a("CastIn", "Cast") and y.is_float]
    windows = [y for y in readers if y.op == "InputWindow"]
    if x.is_float and any(y.is_a("Cast", "Truncate") and y.dtype.kind in "iu" for y in readers):
        limits.append(2.0**31)
    elif min(limits, default=math.inf) == math.inf and not all(map(_is_only_compared, windows)):
        # Windows saturate. Beside a reading in fp16 they only refine it.
        steps = [(y.params["start"] + WINDOW_STEPS * (sign > 0), y.params["bits"]) for y in windows]
        limits.append(max(sign * count * 2.0**-bits for count, bits in steps))
    return min(limits, default=math.inf)


def _passes_whole_value(y: Tensor, read: Tensor) -> bool:
    if read.is_float:
        return y.op == "Reshape" and read.op == "Input"
    return y.is_a(Kind.MOVEMENT, Trait.CAST) and not (y.is_float or y.dtype == BOOL or indexes(y, read))


def _is_only_compared(window: Tensor) -> bool:
    def passes(y: Tensor, read: Tensor) -> bool:
        return not y.is_float and y.is_a(Kind.MOVEMENT, Trait.CAST, "Add", "Sub")

    return all(passes(y, read) or y.is_a(Trait.COMPARISON) for y, read in uses(window, passes))


def _fp16_limit(rounded: Tensor, sign: int) -> float:
    if all(y.op == "CastOut" for y in rounded.readers) and not rounded.inputs[0].is_float:
        return math.inf  # a Cast of integers straight to an output skips fp16
    if sign < 0 and any(y.is_a("Softmax", "LogSoftmax") for y, _ in uses(rounded, is_arithmetic)):
        return math.inf  # a mask, which the rewrites for attention take at any size
    pending, seen = [_Saturated(rounded, sign * FP16_MAX)], set[Tensor]()
    while pending:
        if (state := pending.pop()).tensor not in seen and state.tensor.encoding is None:
            seen.add(state.tensor)
            for y in state.tensor.readers:
                if (after := _after(y, *state, seen)) is None:
                    return CHIP_MAX if _is_brought_down(rounded) else FP16_MAX
                pending += after
    return math.inf


def _after(y: Tensor, x: Tensor, value: float, saturated: set[Tensor]) -> list[_Saturated] | None:
    """What a saturated value becomes in an op: nothing if the result is right anyway, and None if it is wrong."""
    constant = next((each.value for each in y.inputs if each.is_constant and each.size), None)
    if y.is_a("Quantize", "FakeQuantize", "QuantizeLinear", *(_TAKES_GREATEST if value < 0 else _TAKES_LEAST)):
        return []
    if abs(value) > _FLAT_BEYOND.get(y.op, math.inf) or (y.op == "Cast" and y.dtype == BOOL):
        return []
    if y.is_a(Trait.COMPARISON) and constant is not None:
        return [] if (constant * np.sign(value) < abs(value)).all() else None
    if y.is_a(Trait.COMPARISON) and len({each.before(Trait.CAST, "Truncate", "Max") for each in y.inputs}) == 1:
        return []  # Floor and Ceil hold a value against its own whole part, which saturates alike
    if y.op == "Clip" and not y.params["min_value"] <= value <= y.params["max_value"]:
        return []
    if y.op == "Select" and any(each in saturated for each in _compared_for(y.inputs[0])):
        return []  # the model, or a rewrite, has another way for large values
    if y.is_a(Trait.SELECTS) and not indexes(y, x):
        return [_Saturated(y, value)]
    if y.op in ("Neg", "Abs"):
        return [_Saturated(y, -value if y.op == "Neg" else abs(value))]
    if y.op in ("Add", "Mul") and constant is not None:
        results = value + constant if y.op == "Add" else value * constant
        if results.min() > 0 or results.max() < 0:
            return [_Saturated(y, float(results.flat[np.abs(results).argmin()]))]
    return None


def _compared_for(condition: Tensor) -> Iterator[Tensor]:
    if condition.is_a(Trait.COMPARISON):
        yield from (x.before("Abs") for x in condition.inputs)
    elif condition.is_a("And", "Or", "Not", Trait.RESHUFFLE):
        for x in condition.inputs:
            yield from _compared_for(x)


def _is_brought_down(x: Tensor) -> bool:
    """The HTP reads values up to twice fp16's greatest, and they are safe if they are first of all scaled down."""
    readers = [y for y, _ in uses(x, lambda y, read: y.is_a(Kind.MOVEMENT)) if not y.is_a(Kind.MOVEMENT)]
    return all(y.op == "Mul" and y.inputs[1].is_constant and np.abs(y.inputs[1].value).max() <= 0.5 for y in readers)
