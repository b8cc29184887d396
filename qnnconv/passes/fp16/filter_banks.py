"""Faint bins beside loud ones. Rounding a wave and its Fourier filters to fp16 adds noise 70 dB below the loudest bin.

So the filter bank also takes what each of the two has lost, as further input channels.
"""

from collections.abc import Sequence

from qnnconv.graph import Graph, Tensor, Trait
from qnnconv.graph import functions as fn
from qnnconv.graph.integers import EXACT_IN_FP16
from qnnconv.graph.simulation import to_fp16
from qnnconv.graph.types import FP16_MAX, INT32
from qnnconv.graph.wide_inputs import fixed_point, is_wide_input
from qnnconv.passes.fp16.shared_exponents import shareable_axes
from qnnconv.samples.uses import is_learned

_BITS = 17  # after the point: a 16-bit sample's 15, and two for sound that was resampled or scaled since
_COARSER_FROM = EXACT_IN_FP16 * 2.0**-_BITS  # the magnitude from which fp16 has fewer
_LIFT = 2.0**4  # makes the finest of those bits a normal fp16 number
_MAX_MOVES = 12  # ops between an input and its filter bank


def unpooled_filter_banks(graph: Graph, ends: Sequence[Tensor]) -> list[Tensor]:
    """The fixed filter banks over inputs whose bins reach these ends one by one. In a band the noise averages out."""
    shareable = shareable_axes([y for y in graph.order(ends) if y.inputs])
    return [y for y, axes in shareable.items() if y.rank - 1 not in axes and _is_bank(y)]


def refine_filter_bank(y: Tensor) -> Tensor:
    """Conv(x, w) -> Conv([x, x, what x lost], [w rounded, what w lost, w rounded]), and likewise for MatMul."""
    x, w, *bias = y.inputs
    high = y.graph.constant(to_fp16(w.value), w.dtype)
    made = y.with_inputs(fn.concat([x, x, _lost(x)], -1), fn.concat([high, w - high, high / _LIFT], -2), *bias)
    y.graph.replace(y, made)
    return made


def _is_bank(y: Tensor) -> bool:
    is_plain = y.is_a("Conv2d", "MatMul") and y.params.get("group", 1) == 1 and not y.params.get("transpose_in1")
    return is_plain and y.inputs[1].is_constant and _is_moved_input(y.inputs[0]) and not is_learned(y)


def _is_moved_input(x: Tensor, moves: int = _MAX_MOVES) -> bool:
    if is_wide_input(x):
        return True
    copies = x.is_a(Trait.RESHUFFLE, "Concat", "Gather", "Pad") and not x.params.get("pad_constant_value")
    return copies and moves > 0 and all(_is_moved_input(each, moves - 1) for each in x.inputs if each.is_float)


def _lost(x: Tensor) -> Tensor:
    """What fp16 has rounded off samples, times `_LIFT`. They may be 16-bit whole numbers, or of unit range."""
    if not is_wide_input(x):
        return x.with_inputs(*(_lost(each) if each.is_float else each for each in x.inputs))
    size, coarse, fine = x.apply("Abs"), fn.clip(x, -1, 1) * EXACT_IN_FP16, 2**_BITS // EXACT_IN_FP16
    whole = coarse.apply("Round")
    steps = whole.cast(INT32) * fine + ((coarse - whole) * fine).apply("Round").cast(INT32)
    most = 1 - 1 / (4 * EXACT_IN_FP16)  # larger samples round to 1 in fp16, and would take another window
    of_unit = (fixed_point(x, -most, most, _BITS) - steps).cast(x.dtype) * (_LIFT * 2.0**-_BITS)
    of_whole = (x.cast(INT32) - fn.clip(x, -FP16_MAX, FP16_MAX).cast(INT32)).cast(x.dtype) * _LIFT
    is_whole = (size > EXACT_IN_FP16) & (size < FP16_MAX)
    return fn.where((size > _COARSER_FROM) & (size < 1), of_unit, fn.where(is_whole, of_whole, 0))
