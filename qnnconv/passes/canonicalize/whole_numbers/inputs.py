"""Exact rounding and comparison of float32 inputs. Only a Cast straight to int32 sees them before fp16 does."""

from collections.abc import Callable

import numpy as np

from qnnconv.graph import Tensor, Trait
from qnnconv.graph import functions as fn
from qnnconv.graph.integers import EXACT_IN_FP16, INT32_MAX, is_integer
from qnnconv.graph.rewrite import Rules
from qnnconv.graph.types import FLOAT32, INT32
from qnnconv.passes.canonicalize.whole_numbers.whole import is_wide_float

_MAX_MOVES = 16  # ops that are searched between a tensor and the input that it copies

rules = Rules()


def truncated_input(x: Tensor) -> Tensor | None:
    return from_input(x, lambda source: source.cast(INT32))


def from_input(x: Tensor, function: Callable[[Tensor], Tensor]) -> Tensor | None:
    """If `x` holds a float32 input's values, as they came or rearranged, an elementwise function of the input."""
    moves: list[Tensor] = []
    while len(moves) < _MAX_MOVES and is_wide_float(x) and x.is_a(Trait.RESHUFFLE, "Gather", "GatherElements", "Cast"):
        moves += [x] if x.op != "Cast" else []
        x = x.inputs[0]
    if x.op != "CastIn" or x.inputs[0].dtype != FLOAT32:
        return None
    x = function(x)
    for move in reversed(moves):
        x = move.with_inputs(x, *move.inputs[1:])
    return x


@rules("Cast")
def truncate_before_moving(cast: Tensor) -> Tensor | None:
    """Cast(move(input)) -> move(Cast(input)), for a Cast to integers."""
    whole = truncated_input(cast.inputs[0]) if is_integer(cast.dtype) else None
    return None if whole is None else whole.cast(cast.dtype)


@rules("Floor", "Ceil")
def round_from_whole_part(y: Tensor) -> Tensor | None:
    """Floor(input) -> n - (input < n), and Ceil(input) -> n + (input > n), where n = Cast(input, int32)."""
    x = y.inputs[0]
    if (whole := truncated_input(x)) is None:
        return None
    rounded = whole.cast(x.dtype)
    result = whole - (x < rounded).cast(INT32) if y.op == "Floor" else whole + (x > rounded).cast(INT32)
    return result.cast(x.dtype)


@rules(Trait.COMPARISON)
def compare_whole_parts_first(y: Tensor) -> Tensor | None:
    """a < b -> Select(int(a) == int(b), a < b, int(a) < int(b)). fp16 merges neighbours such as 50256 and 50257."""
    if not y.inputs[0].is_float:
        return None
    a, b = (None if x.is_constant else truncated_input(x) for x in y.inputs)
    if (a is None) != (b is None):
        a, b = (_truncated_constant(x) if whole is None else whole for x, whole in zip(y.inputs, (a, b)))
    if a is None or b is None:
        return None
    # From 1024 on fp16 has no fractions to compare, and the HTP may round an input unlike an equal constant.
    undecided = a.apply("Equal", b) & (b.apply("Abs") < EXACT_IN_FP16 // 2)
    return fn.where(undecided, y, y.with_inputs(a, b))


@rules("Div", "Rem", "BitAnd")
def divide_before_widening(y: Tensor) -> Tensor | None:
    """Cast(x, int64) / c -> Cast(x / c, int64), for a uint32 x, which may not fit the int32 that stands for int64."""
    match y.inputs:
        case [Tensor("Cast", [x]), other] if x.dtype == np.uint32 and y.dtype.itemsize == 8 and other.is_constant:
            fits = not y.is_float and 0 <= other.value.min() <= other.value.max() < 2**32
            return y.with_inputs(x, other.cast(x.dtype)).cast(y.dtype) if fits else None
    return None


def _truncated_constant(x: Tensor) -> Tensor | None:
    return x.cast(INT32) if x.is_constant and 1 <= np.abs(x.value).max() < INT32_MAX else None
