"""Tests of a float32 input's own values, which fp16 would round or saturate first."""

import functools
import math

import numpy as np

from qnnconv.graph import Graph, Tensor, Trait
from qnnconv.graph import functions as fn
from qnnconv.graph.integers import EXACT_IN_FLOAT32, EXACT_IN_FP16
from qnnconv.graph.ops.quantized import WINDOW_STEPS
from qnnconv.graph.rewrite import Rules, rewrite
from qnnconv.graph.simulation import to_fp16
from qnnconv.graph.types import INT32
from qnnconv.graph.wide_inputs import finest_bits, fixed_point, is_wide_input
from qnnconv.passes.canonicalize.whole_numbers.inputs import from_input
from qnnconv.samples.clusters import clusters
from qnnconv.samples.hints import span_of

_COARSEST_BITS = -100  # a window with this step ends at 4e34
_FRACTION_BITS = 6  # of a large input, as far as the windows allow
_LARGE = 16  # from here fp16 steps by 1/64, which may be much of the spread of a feature such as a latitude
_MAX_WINDOWS = 16

_picks, _tests = Rules(), Rules()


def compare_inputs_unrounded(graph: Graph) -> None:
    rewrite(graph, _picks, once=True)
    rewrite(graph, _tests, once=True)


@_tests("IsNan")
def find_nan_before_rounding(test: Tensor) -> Tensor | None:
    """IsNan(input) -> whether it saturates the widest Quantize. On the HTP, IsNan is true of all beyond 65504."""

    def saturates(x: Tensor) -> Tensor:
        return fixed_point(x, -1, 1, _COARSEST_BITS).apply("Abs") >= WINDOW_STEPS // 2

    return from_input(test.inputs[0], saturates)


@_picks("MatMul")
def pick_features_by_gathering(product: Tensor) -> Tensor | None:
    """MatMul(input, one-hot columns) -> Gather(input), before comparisons, which can then see more of its digits."""
    x, w = product.inputs
    if not (w.is_constant and w.rank == 2 and all(y.is_a(Trait.COMPARISON) for y in product.readers)):
        return None
    if x.before(Trait.RESHUFFLE).op != "CastIn" or not x.is_float:
        return None
    columns = w.value if product.params.get("transpose_in1") else w.value.T
    if not (np.isin(columns, (0, 1)).all() and (columns.sum(1) == 1).all()):
        return None
    return fn.take(x, columns.argmax(1).tolist(), -1)


@_tests(Trait.COMPARISON)
def compare_in_fixed_point(y: Tensor) -> Tensor | None:
    """input < c -> the same in fixed point, for the thresholds that fp16 could not tell from the values near them."""
    x, thresholds = sorted(y.inputs, key=lambda each: each.is_constant)
    source = x.before(Trait.RESHUFFLE, "Gather", "GatherElements")
    if not (thresholds.is_constant and is_wide_input(source)):
        return None
    values = np.nan_to_num(thresholds.value.astype(np.float64)).clip(-EXACT_IN_FLOAT32, EXACT_IN_FLOAT32)
    is_fine = (np.abs(values) >= _LARGE) & (np.abs(values) < EXACT_IN_FP16 // 2) & (values != to_fp16(values))
    narrow = [*clusters([values[is_fine]], None), *clusters([], span_of(source.inputs[0]))]
    ranges = [(low, high, 1) for low, high in narrow]
    if (large := values[(np.abs(values) >= EXACT_IN_FP16 // 2) & (values != np.rint(values))]).size:
        low, high = large.min() - 1, large.max() + 1
        ranges.insert(0, (low, high, min(math.ceil((high - low) * 2**_FRACTION_BITS / WINDOW_STEPS), _MAX_WINDOWS)))
    result = y
    for low, high, windows in ranges:
        bits, within = finest_bits(low, high, windows), (low < values) & (values < high)
        fixed = from_input(x, functools.partial(fixed_point, low=low, high=high, bits=bits))
        if fixed is not None and within.any() and bits > 0:  # values outside the range saturate, on the right side
            marks = y.graph.constant(np.rint(np.where(within, values, 0) * 2.0**bits), INT32)
            exact = y.with_inputs(*(fixed if each is x else marks for each in y.inputs))
            result = exact if within.all() else fn.where(y.graph.constant(within), exact, result)
    return result
