"""Float functions that the SDK gets wrong for some values, and searches in rows too long for its 16-bit indices."""

import math

import numpy as np

from qnnconv.errors import Refusal
from qnnconv.graph import Tensor
from qnnconv.graph import functions as fn
from qnnconv.graph.errata import Errata
from qnnconv.graph.types import FP16_MAX

SMALLEST_FP16 = 2.0**-24
UNDERFLOWING_EXPONENT = -18.0  # Exp of it is 0 in fp16
MAX_RUNNING_SUM, SUMMED_BLOCK = 8, 256
MAX_SEARCHED_ROW, SEARCHED_BLOCK = 2**15, 2**10
MAX_SORTED_ROW = 2**16 - 1
_DOMAINS = {"Exp": (UNDERFLOWING_EXPONENT, 11.0859375), "Log": (SMALLEST_FP16, FP16_MAX), "Atan": (-8192, 8192)}

clips = Errata("Floats")
guards = Errata("Floats")
erratum = Errata("Floats")
erratum.declare(
    order_ties="TopK(x) -> ArgMax k times, or a count of larger values. TopK gives equal values in any order.",
    bring_divisor_within_range="""a / b -> (a·s) / (b·s). Div multiplies by the reciprocal, which is 0 for a divisor
    above 16,384.""",
)


@erratum("Softplus", "Tanh")
def write_out_softplus(y: Tensor) -> Tensor | None:
    """Softplus(x) -> Relu(x) + a polynomial in Exp(-Abs(x)). Softplus is 3% off, and NaN far below zero."""
    match y:
        case Tensor("Tanh", [Tensor("Softplus", [x])]):  # Mish's gate has a shorter form
            e = fn.clip(x, UNDERFLOWING_EXPONENT, 4.75).apply("Exp")  # from there on the gate is 1 in fp16
            odds = e * (e + 2)
            return odds / (odds + 2)
        case Tensor("Softplus", [x]) if any(reader.op != "Tanh" for reader in y.readers):
            e = (-x.apply("Abs")).apply("Exp")  # the polynomial below is within 0.05% of log(1 + e)
            return x.apply("Relu") + e * (0.99955 + e * (-0.48550 + e * (0.25172 + e * -0.07285)))
    return None


@erratum("LogSoftmax")
def write_out_log_softmax(y: Tensor) -> Tensor:
    """LogSoftmax(x) -> x - max - Log(sum of Exp). LogSoftmax is wrong for rows of one value, and for large values."""
    shifted = y.inputs[0] - fn.reduce("ReduceMax", y.inputs[0], [-1])
    powers = shifted.apply("Exp")
    peaks = (shifted >= 0).cast(y.dtype)  # summed separately, so that the small terms of a confident row still count
    others = fn.reduce("ReduceSum", powers * (1 - peaks), [-1]) + (fn.reduce("ReduceSum", peaks, [-1]) - 1)
    logarithm = others.apply("Log1p")
    if y.shape[-1] > FP16_MAX:  # the sum may overflow, where the mean is still accurate
        by_mean = fn.reduce("ReduceMean", powers, [-1]).apply("Log") + math.log(y.shape[-1])
        logarithm = fn.where(others < FP16_MAX / 2, logarithm, by_mean)
    return shifted - logarithm


@erratum("CumSum")
def accumulate_by_a_product(y: Tensor) -> Tensor | None:
    """CumSum(x) -> x @ a triangle of ones. CumSum rounds to fp16 at every step, and so drifts."""
    axis = y.params["axis"]
    if not y.is_float or y.shape[axis] <= MAX_RUNNING_SUM:
        return None
    x = fn.move_axis(y.inputs[0], axis, -1)
    length, block = x.shape[-1], min(x.shape[-1], SUMMED_BLOCK)
    blocks = fn.pad_axis(x, -1, 0, -length % block).reshape((-1, block))
    sums = fn.matmul(blocks, y.graph.constant(np.tri(block).T, y.dtype)).reshape((x.size // length, -1, block))
    if length > block:  # each block starts from the total of those before it
        sums = sums + fn.pad_axis(fn.slice_axis(sums, 2, -1, None), 1, 1, -1).apply("CumSum", axis=1)
    return fn.move_axis(fn.slice_axis(sums.reshape((*x.shape[:-1], -1)), -1, 0, length), -1, axis)


@clips("Max", "Min", "Clip", "Relu")
def fold_disjoint_clips(y: Tensor) -> Tensor | None:
    """Max(Min(x, 2), 3) -> 3. Clips whose ranges do not meet are joined into one, with its ends the wrong way round."""
    (low, high), (least, most) = _clip_range(y), _clip_range(y.inputs[0])
    return fn.full(y, y.shape, low if most < low else high) if most < low or least > high else None


def _clip_range(y: Tensor) -> tuple[float, float]:
    if y.op in ("Max", "Min") and (bound := y.inputs[1].scalar) is not None:
        return (bound, math.inf) if y.op == "Max" else (-math.inf, bound)
    return y.params.get("min_value", 0 if y.op == "Relu" else -math.inf), y.params.get("max_value", math.inf)


@guards(*_DOMAINS)
def clip_to_domain(y: Tensor) -> Tensor | None:
    """f(x) -> f(Clip(x)). Exp is NaN below -88 and above 11.09, Log of 0 is -7.6, and Atan is NaN near 65,504."""
    integer_bits = {"Exp": 16, "Log": 8}.get(y.op, 0)
    if all(x.op == "FakeQuantize" and x.params["encoding"].bits <= integer_bits for x in (*y.inputs, *y.readers)):
        return None  # it runs on integer codes
    x, (low, high) = y.inputs[0], _DOMAINS[y.op]
    if x.op == "Clip" and low <= x.params["min_value"] and x.params["max_value"] <= high:
        return None
    return y.with_inputs(fn.clip(x, low, high))


@guards("Pow")
def select_extreme_powers(power: Tensor) -> Tensor:
    """Pow(x, e) -> Select(underflows, 0, Pow(x, e)). A power that underflows is NaN, and 0 to the power of 0 is 0."""
    base, exponent = power.inputs
    size = base.apply("Abs")
    if number := exponent.scalar:
        limit = math.exp(min(UNDERFLOWING_EXPONENT / number, 12))  # e¹² is beyond fp16
        return fn.where(size < limit if number > 0 else size > limit, 0, power) if 0 < limit < FP16_MAX else power
    logarithm = fn.clip(size, SMALLEST_FP16, FP16_MAX).apply("Log") * exponent
    return fn.where(exponent.apply("Equal", 0), 1, fn.where(logarithm < UNDERFLOWING_EXPONENT, 0, power))


@erratum("ArgMax", "ArgMin")
def search_long_rows_in_blocks(y: Tensor) -> Tensor | None:
    """ArgMax(x) -> the best block, then ArgMax in it. ArgMax of over 32,768 floats breaks ties wrongly."""
    x, last = y.inputs[0], y.rank - 1
    length = x.shape[y.params["axis"]]
    if not x.is_float or length <= MAX_SEARCHED_ROW or y.params["axis"] != last:
        return None
    filler = fn.take(x, [length - 1] * (-length % SEARCHED_BLOCK), last)
    blocks = fn.concat([x, filler], last).reshape((y.size, -1, SEARCHED_BLOCK))
    best = fn.reduce(y.op.replace("Arg", "Reduce"), blocks, [2]).apply(y.op, axis=1)
    within = blocks.apply(y.op, axis=2).apply("GatherElements", best, axis=1)
    return (best * SEARCHED_BLOCK + within).reshape(y.shape)


@erratum("TopK")
def take_the_top_of_each_part(y: Tensor) -> Tensor | None:
    """TopK(x) -> TopK of the TopK of each part. TopK's indices wrap round in a row of over 65,535 floats."""
    x, k, last = y.inputs[0], y.params["k"], y.rank - 1
    if not x.is_float or x.shape[last] <= MAX_SORTED_ROW:
        return None
    if 2 * k > MAX_SORTED_ROW:
        raise Refusal(f"of a row this long the HTP can take at most {MAX_SORTED_ROW // 2:,} values")
    starts = range(0, x.shape[last], MAX_SORTED_ROW)
    parts = [fn.slice_axis(x, last, start, start + MAX_SORTED_ROW) for start in starts]
    found = fn.concat([p.apply("TopK", k=min(k, p.shape[last])) + start for p, start in zip(parts, starts)], last)
    best = x.apply("GatherElements", found, axis=last).apply("TopK", k=k)
    return found.apply("GatherElements", best, axis=last)
