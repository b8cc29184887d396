"""What is known of the input values for which a binary holds: what was checked, and what range analysis proves."""

import bisect
import math
from collections.abc import Callable, Mapping, Sequence

from qnnconv.graph import Array, Graph, Tensor, Trait
from qnnconv.graph.cost import macs
from qnnconv.graph.integers import INT32_MAX
from qnnconv.graph.ranges import WEIGHT_BLOCK, Bounds
from qnnconv.graph.simulation import Arithmetic, simulate
from qnnconv.graph.types import FLOAT16, FP16_MAX, INT32
from qnnconv.outputs.result import InputRange
from qnnconv.passes.canonicalize.extremes import MAX_DIVISOR
from qnnconv.passes.legalize.io_format import to_binary
from qnnconv.passes.plan import Plan
from qnnconv.samples.arrays import Port, Sample, ends_of

# Beyond these, finding a figure would add noticeably to the time that a conversion takes.
_MAX_PROVEN_OPS = 150
_MAX_RUN_MACS = 1e10
_MAX_RUN_VALUES = 1e8

_STEPS_PER_OCTAVE = 8  # of the magnitudes that a proof is tried for
_OCTAVES = 32
_GROWING = ("Add", "Sub", "Mul", "Pow", "MatMul", "ReduceSum", "CumSum")


def stated_ranges(final: Graph, plan: Plan, tried: Sequence[Sample]) -> dict[str, InputRange]:
    """`tried` has the inputs on which the binary passed its check, as the model takes them."""
    checked, order = ends_of(tried), final.order()
    numbers = [x for x in final.inputs if x.dtype.kind != "b"]
    sizes = {x: max(map(abs, checked.get(str(x.name), (1,)))) or 1 for x in numbers}
    headroom = _headroom(final, plan, tried)
    whole = _whole_number_ops(order)
    integers = _proven(whole, {x: 1 for x in numbers if x in whole}) if any(y.is_a(*_GROWING) for y in whole) else {}
    is_small = sum(x.size for x in order if x.is_constant) <= WEIGHT_BLOCK
    proven = _proven(order, sizes) if is_small and all(x.encoding is None for x in order) else {}
    ranges = {}
    for x in numbers:
        limits = [end if math.isfinite(end) else None for end in final.input_limits.get(str(x.name), (math.inf,) * 2)]
        own = checked.get(str(x.name))
        fits = int(integers[x]) if x in integers else None
        ranges[str(x.name)] = InputRange(own, headroom if x.is_float else None, proven.get(x), fits, *limits)
    return ranges


def _headroom(final: Graph, plan: Plan, tried: Sequence[Sample]) -> float | None:
    """None where a tensor is at fp16's limit by design, as a mask is, since that says nothing of the others."""
    order = [y for y in final.order() if y.inputs]
    too_costly = sum(map(macs, order)) * len(tried) > _MAX_RUN_MACS or sum(y.size for y in order) > _MAX_RUN_VALUES
    if too_costly or not tried or any(y.encoding for y in order):
        return None
    peaks = [0.0]

    def see(y: Tensor, value: Array) -> None:
        if y.dtype == FLOAT16 and not y.is_a(Trait.RESHUFFLE):
            peaks.extend(map(abs, ends_of([{"": value}]).get("", ())))

    for feeds in tried:
        simulate(final, to_binary(feeds, list(map(Port.of, final.inputs)), plan), Arithmetic.EXACT, see=see)
    return _rounded_down(FP16_MAX / max(peaks)) if 0 < max(peaks) < FP16_MAX else None


def _whole_number_ops(order: Sequence[Tensor]) -> list[Tensor]:
    """The integer inputs, and what is computed from them with no float in between."""
    found: dict[Tensor, None] = {}
    for y in order:
        if not y.is_real and (y.op == "Input" or any(x in found for x in y.inputs)):
            found[y] = None
    return list(found)


def _proven(tensors: Sequence[Tensor], sizes: Mapping[Tensor, float]) -> dict[Tensor, float]:
    """The largest magnitudes, in the proportions of `sizes` and no less, at which none of the tensors overflows."""
    computed = [y for y in tensors if y.inputs]
    if len(computed) > _MAX_PROVEN_OPS:
        return {}

    def at(step: int) -> dict[Tensor, float]:
        return {x: _held(x, size * 2 ** (step / _STEPS_PER_OCTAVE)) for x, size in sizes.items()}

    def overflows(step: int) -> bool:
        bounds = Bounds(given={x: (0 if x.dtype.kind == "u" else -size, size) for x, size in at(step).items()})
        return not all(_fits(y, bounds.magnitude) for y in computed)

    if overflows(0):
        return {}
    return at(bisect.bisect_left(range(_OCTAVES * _STEPS_PER_OCTAVE), True, key=overflows) - 1)


def _held(x: Tensor, size: float) -> float:
    """A round number that is at most `size`, and that the input's type holds."""
    if x.is_float:
        return _rounded_down(min(size, INT32_MAX))
    most = min(2 ** (8 * x.dtype.itemsize - (x.dtype.kind == "i")) - (x.dtype.kind == "u"), INT32_MAX)
    return most if size >= most else math.floor(_rounded_down(size))


def _fits(y: Tensor, magnitude: Callable[[Tensor], float]) -> bool:
    if y.dtype == FLOAT16:
        return magnitude(y) <= FP16_MAX and (y.op != "Div" or magnitude(y.inputs[1]) <= MAX_DIVISOR)
    return y.dtype != INT32 or magnitude(y) <= INT32_MAX


def _rounded_down(value: float) -> float:
    """To two digits."""
    unit = 10.0 ** (math.floor(math.log10(value)) - 1)
    return float(f"{math.floor(value / unit) * unit:.2g}")
