"""Following a float formula back to integers, inputs and constants, and writing it as a fixed-point `Sum` of them.

A formula's gain is how much an error in it is magnified. It is stated so that an error of TOLERANCE / gain is harmless.
"""

import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np

from qnnconv.graph import Tensor, Trait
from qnnconv.graph import functions as fn
from qnnconv.graph.broadcasts import moved
from qnnconv.graph.fixed_point import FRACTION_BITS, Sum, concatenated, fraction_steps
from qnnconv.graph.integers import EXACT_IN_FP16, INT32_MAX
from qnnconv.graph.ops.definition import resized
from qnnconv.graph.ops.image import bilinear_sources, nearest_sources
from qnnconv.graph.ranges import Bounds, Interval
from qnnconv.graph.types import INT32
from qnnconv.graph.wide_inputs import finest_bits, fixed_point, is_wide_input

TOLERANCE = 2.0**-8
ACCURATE_IN_FP16 = TOLERANCE * EXACT_IN_FP16  # fp16 holds a smaller magnitude within the tolerance
# An input is read finely within these magnitudes: fractions, standardized values, and time steps, pixels or pitches.
USUAL_MAGNITUDES = (1.9, 7.9, 1000.0)
_USUAL_WINDOWS, _KNOWN_WINDOWS = 8, 16  # the most that are spent on a usual magnitude, and on an input's known range
_BEYOND_FLOAT32 = TOLERANCE * 2**26  # from this magnitude on, float32 itself is off by more than the tolerance
_USUAL_FACTOR = 2**7  # what a run-time factor of unknown size counts as
_MAX_DEPTH, _MAX_TERMS, _MAX_SUMMANDS = 40, 64, 16  # what lies beyond them is computed in fp16


class ExactFormulas:
    """Call it with a float tensor and its gain. What it cannot follow becomes a float term of the sum.

    `ranges` gives the intervals that are known of inputs, by name. `integers` may know more tensors to be whole.
    """

    def __init__(
        self,
        ranges: Callable[[], Mapping[str, Interval]] = dict,
        integers: Callable[[Tensor], Tensor | None] = lambda x: None,
    ) -> None:
        self._ranges, self._integers, self._bounds = ranges, integers, Bounds()
        self._known: dict[tuple[Tensor, float], Sum] = {}
        self._depth = 0

    def __call__(self, y: Tensor, gain: float) -> Sum:
        if not y.is_float:
            return Sum.of(y, self._bounds.magnitude(y))
        gain = 2.0 ** math.ceil(math.log2(min(max(gain, 2.0**-30), 2.0**30)))
        if (y, gain) not in self._known:
            self._depth += 1
            with np.errstate(all="ignore"):  # a formula with an infinite constant is dropped below
                found = self._follow(y, gain) if self._depth <= _MAX_DEPTH and not y.is_constant else None
            self._depth -= 1
            if found is None or len(found.terms) > _MAX_TERMS or not math.isfinite(found.exact_reach):
                whole = None if y.is_constant else self._integers(y)
                found = Sum.of(y) if whole is None else self(whole, gain)
            self._known[y, gain] = found
        return self._known[y, gain]

    def _follow(self, y: Tensor, gain: float) -> Sum | None:
        if y.dtype.itemsize < 4:  # the model itself rounds here
            return None
        if is_wide_input(y):
            return self._read(y, gain)
        match y.op, y.inputs:
            case "Cast", [x]:
                return self(x, gain)
            case "Add", [a, b]:
                return self(a, gain) + self(b, gain)
            case "Sub", [a, b]:
                return self(a, gain) - self(b, gain)
            case "Neg", [x]:
                return -self(x, gain)
            case "Mul" | "Div", [x, constant] if constant.is_constant:
                factor = self(constant, gain).offset ** (1 if y.op == "Mul" else -1)
                return self(x, gain * np.abs(factor).max()).scaled(factor) if np.isfinite(factor).all() else None
            case "CumSum", [x]:
                length = y.shape[y.params["axis"]]
                return self(x, gain * length).accumulated(y.params["axis"], length)
            case _, [x] if y.is_a(Trait.RESHUFFLE):
                return self(x, gain).moved(functools.partial(moved, y))
        found = self._follow_at_a_cost(y, gain)
        return found if found and found.exact_reach * gain > ACCURATE_IN_FP16 else None

    def _follow_at_a_cost(self, y: Tensor, gain: float) -> Sum | None:
        """These steps take float terms into int32 too, which only pays beside a large exact part."""
        match y.op, y.inputs:
            case "Mul", [a, b]:
                first, second = (self(x, gain * _USUAL_FACTOR) for x in (a, b))
                return None if first.has_floats or second.has_floats else first * second
            case "Concat", parts:
                return concatenated([self(x, gain) for x in parts], [x.shape for x in parts], y.params["axis"])
            case "Gather", [x, indices]:
                return _gathered(self(x, gain), x.shape[y.params["axis"]], indices, y.params["axis"])
            case "Select", [condition, a, b]:
                return _chosen(condition, self(a, gain), self(b, gain))
            case "Max" | "Min", [a, b]:
                first, second = self(a, gain), self(b, gain)
                if b.is_constant and second.exact_reach > INT32_MAX // 2:
                    return None
                if max(first.exact_reach, second.exact_reach) * gain <= ACCURATE_IN_FP16:
                    return None
                return _chosen(((first - second) if y.op == "Min" else (second - first)).floor() < 0, first, second)
            case "Rem", [x, divisor] if divisor.is_constant and divisor.value.all():
                dividend, period = self(x, gain), self(divisor, gain).offset
                if dividend.exact_reach * gain <= ACCURATE_IN_FP16:
                    return None
                return dividend - Sum.of(dividend.scaled(1 / period).rounded("Cast")).scaled(period)
            case "Floor" | "Ceil" | "Round", [x] if not (argument := self(x, gain)).has_floats:
                return Sum.of(argument.rounded(y.op), argument.exact_reach + 1)
        simpler = _spelled_out(y, lambda x: self(x, gain).exact_reach > 0)
        return None if simpler is None else self(simpler, gain)

    def _read(self, x: Tensor, gain: float) -> Sum:
        """The whole part is exact. The fraction comes from the finest window that holds the value, else from fp16."""
        windows, whole = self._windows(x, gain), x.cast(INT32)
        has_fraction = x.apply("Abs") < EXACT_IN_FP16 // 2
        fraction = fraction_steps(fn.where(has_fraction, x - whole.cast(x.dtype), 0))
        finest = FRACTION_BITS
        for bits, low, high in windows:
            steps = fixed_point(x, low, high, bits)
            inside = (steps > math.floor(low * 2**bits)) & (steps < math.ceil(high * 2**bits))
            inside = inside & (steps.apply("Abs") >= EXACT_IN_FP16 // 2)  # nearer to zero, fp16 is finer
            rest = steps - fn.clip(whole, math.floor(low), math.ceil(high)) * 2**bits
            fraction = fn.where(inside, fn.clip(rest, -(2**bits), 2**bits) * 2 ** (FRACTION_BITS - bits), fraction)
            finest = bits
        read = Sum.of(whole) + Sum.of(fraction, 2**FRACTION_BITS).scaled(2.0**-FRACTION_BITS)
        return replace(read, slack=2.0**-finest / 2)

    def _windows(self, x: Tensor, gain: float) -> list[tuple[int, float, float]]:
        """The bits after the point and the ends of each stretch that is read finely, the coarsest first."""
        wanted = [(-size, size, _USUAL_WINDOWS) for size in USUAL_MAGNITUDES if size * gain < _BEYOND_FLOAT32]
        known = self._ranges().get(str(x.inputs[0].name))
        if known and max(map(abs, known)) < 2**23:  # from there on, float32 has no fractions
            wanted.append((*known, _KNOWN_WINDOWS))
        enough = min(round(math.log2(gain / TOLERANCE / 2)), FRACTION_BITS)
        stretches = sorted(
            (min(finest_bits(low, high, count), enough), low, high)
            for low, high, count in wanted
            if max(-low, high) * gain > ACCURATE_IN_FP16
        )
        return [
            (bits, low, high)
            for bits, low, high in dict.fromkeys(stretches)
            if bits > 0
            and not any(b >= bits and lo <= low and high <= hi and (lo, hi) != (low, high) for b, lo, hi in stretches)
        ]


def _chosen(condition: Tensor, first: Sum, second: Sum) -> Sum:
    either = Sum.of(condition, 1) * first + Sum.of(~condition, 1) * second
    return replace(either, exact_reach=max(first.exact_reach, second.exact_reach))


def _gathered(source: Sum, length: int, indices: Tensor, axis: int) -> Sum:
    def gather(x: Tensor) -> Tensor:
        if x.shape[axis] == 1:
            return x.reshape((*x.shape[:axis], *(1,) * indices.rank, *x.shape[axis + 1 :]))
        return fn.take(x, x.graph.constant(indices.value) if indices.is_constant else indices, axis)

    return (source if indices.is_constant else source.uniform_along(axis)).moved(gather)


def _spelled_out(y: Tensor, has_exact_part: Callable[[Tensor], bool]) -> Tensor | None:
    """The same values from ops that can be followed, if that may gain something."""
    if not y.is_a("Relu", "Abs", "Clip", "Pad", "Upsample", "ResizeBilinear", "ReduceSum", "MatMul"):
        return None
    x = y.inputs[0]
    summands = {"MatMul": x.shape[-1:], "ReduceSum": [x.size // y.size]}.get(y.op, [1])[0]
    if summands > _MAX_SUMMANDS or not all(each.is_constant or has_exact_part(each) for each in y.inputs):
        return None
    match y.op:
        case "Relu":
            return x.apply("Max", 0)
        case "Abs":
            return x.apply("Max", -x)
        case "Clip":
            return x.apply("Max", y.params["min_value"]).apply("Min", y.params["max_value"])
        case "Pad":
            for axis, amounts in enumerate(y.params["pad_amount"]):
                before, after = (fn.full(x, resized(x.shape, axis, n), y.params["pad_constant_value"]) for n in amounts)
                x = fn.concat([before, x, after], axis)
        case "Upsample":
            for axis in (1, 2):
                x = fn.take(x, nearest_sources(x.shape[axis], y.shape[axis]).tolist(), axis)
        case "ResizeBilinear":
            modes = {key: mode for key, mode in y.params.items() if key != "shape"}
            for axis in (axis for axis in (1, 2) if x.shape[axis] != y.shape[axis]):
                at = bilinear_sources(x.shape[axis], y.shape[axis], **modes)
                low, high = (fn.take(x, whole(at).astype(int).tolist(), axis) for whole in (np.floor, np.ceil))
                x = low + (high - low) * (at % 1).reshape(-1, *(1,) * (3 - axis))
        case "ReduceSum":
            for axis in y.params["axes"]:
                x = functools.reduce(Tensor.__add__, fn.split(x, axis, [1] * x.shape[axis]))
        case "MatMul":
            w = fn.move_axis(y.inputs[1], -1, -2) if y.params.get("transpose_in1") else y.inputs[1]
            pairs = zip(fn.split(x, -1, [1] * summands), fn.split(w, -2, [1] * summands))
            x = functools.reduce(Tensor.__add__, (column * row for column, row in pairs))
    return x
