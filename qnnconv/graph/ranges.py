"""Range analysis: an interval that holds all of a tensor's values, from the constants and the inputs' intervals.

Floats may leave their interval by a rounding error, and NaN is not counted. int32 and 64-bit integers are not taken to
wrap, so their intervals show an overflow. An op that has no rule here is unbounded.
"""

import functools
import math
from collections.abc import Mapping
from typing import TypeAlias

import numpy as np

from qnnconv.graph import Array, Graph, Kind, Tensor, Trait
from qnnconv.graph.analysis import propagate
from qnnconv.graph.broadcasts import moved
from qnnconv.graph.formulas import run_step
from qnnconv.graph.graph import SMALL_CONSTANT
from qnnconv.graph.integers import integer_range, is_integer, is_narrow
from qnnconv.graph.ops import OPS
from qnnconv.graph.ops.quantized import WINDOW_STEPS
from qnnconv.graph.types import BOOL, INT32

Interval: TypeAlias = tuple[float, float]
Ends: TypeAlias = Array  # the lower bounds stacked on the upper ones; each has the tensor's rank and broadcasts to it

WEIGHT_BLOCK = 2**18  # weights that are summed at a time, so that temporaries stay in the cache
_CODOMAINS = {"Softmax": (0, 1), "Sigmoid": (0, 1), "Atan": (-math.pi / 2, math.pi / 2)}
_CODOMAINS |= dict.fromkeys(("Tanh", "Erf", "Sin", "Cos", "Sign"), (-1, 1))


class Bounds:
    """Call it with a tensor to get its interval.

    `given` states the intervals of inputs, or of any other tensors. `unknown` is the magnitude taken for a wide integer
    that nothing limits, such as an int64 input. `by_channel` follows each channel's magnitude and forgets signs.
    """

    def __init__(
        self, unknown: float = math.inf, given: Mapping[Tensor, Interval] = {}, by_channel: bool = False
    ) -> None:
        self._unknown = unknown
        self._by_channel = by_channel
        self._follows_casts = bool(given)  # from floats to integers; with nothing given it reads weights in vain
        self._ends = {x: _uniform(x, *interval) for x, interval in given.items()}
        self._value = functools.lru_cache(2)(lambda x: x.value)  # so that a layer's weights are loaded only once

    def __call__(self, tensor: Tensor) -> Interval:
        with np.errstate(all="ignore"):
            ends = propagate(tensor, self._ends, self._derive, self._sources)
        return float(ends.min()), float(ends.max())

    def assume(self, tensor: Tensor, interval: Interval) -> None:
        """State an interval before anything that depends on the tensor is asked for."""
        self._ends[tensor] = _uniform(tensor, *interval)

    def magnitude(self, tensor: Tensor) -> float:
        return max(map(abs, self(tensor)))

    def _sources(self, y: Tensor) -> tuple[Tensor, ...]:
        from_floats = not y.is_float and any(x.is_float for x in y.inputs)
        if _fixed(y) or (from_floats and not (y.op == "Cast" and self._follows_casts)):
            return ()
        return y.inputs

    def _derive(self, y: Tensor) -> Ends:
        ends = self._of_op(y, [self._ends[x] for x in self._sources(y)])
        if ends is None or np.isnan(ends).any():
            reach = math.inf if y.is_float or is_narrow(y.dtype) else self._unknown
            ends = _uniform(y, 0 if y.op == "Input" and y.dtype.kind == "u" else -reach, reach)
        if _wraps(y):
            least, most = integer_range(y.dtype)
            if ends.min() < least or ends.max() > most:
                return _uniform(y, least, most)
        return _symmetric(y, abs(ends).max(0)) if self._by_channel else _overall(y, ends)

    def _of_op(self, y: Tensor, inputs: list[Ends]) -> Ends | None:
        if fixed := _fixed(y):
            return _uniform(y, *fixed)
        if y.is_constant:
            value = self._value(y) if y.size else np.zeros(())
            if self._by_channel and 0 < y.size <= SMALL_CONSTANT:
                return _symmetric(y, abs(value.astype(np.float64)))
            return _uniform(y, float(value.min()), float(value.max()))
        if not inputs:
            return None
        if y.is_float and y.is_a(Trait.PRODUCT) and y.inputs[1].is_constant:
            return _of_layer(y, self._value(y.inputs[1]), inputs[0], inputs[2:])
        return _of_arithmetic(y, inputs)


def stated_bounds(graph: Graph, ranges: Mapping[str, Interval], unknown: float) -> Bounds:
    """Bounds of integers, from the intervals of inputs by name. Unlike `given`, they follow no float layer."""
    bounds = Bounds(unknown)
    for x in graph.inputs:
        if x.name in ranges:
            casts = [y for entry in x.readers for y in entry.readers if y.op == "Cast" and is_integer(y.dtype)]
            for each in casts if x.is_float else [x]:
                bounds.assume(each, ranges[str(x.name)])
    return bounds


def _fixed(y: Tensor) -> Interval | None:
    """The interval of an op whose inputs do not matter."""
    if y.dtype == BOOL:
        return 0, 1
    if y.op in ("FakeQuantize", "DequantizeLinear"):
        return y.params["encoding"].limits
    if y.op == "InputWindow":
        return 0, WINDOW_STEPS
    if y.is_a(Trait.SEARCH):
        return 0, y.inputs[0].shape[y.params.get("axis", -1)] - 1
    return _CODOMAINS.get(y.op)


def _wraps(y: Tensor) -> bool:
    from_uint32 = y.op == "Cast" and y.inputs[0].dtype == np.uint32 and y.dtype == INT32
    return is_narrow(y.dtype) or y.dtype == np.uint32 or from_uint32


def _of_arithmetic(y: Tensor, inputs: list[Ends]) -> Ends | None:
    a, b = inputs[0], inputs[-1]
    match y.op:
        case "Add" | "Max" | "Rounded" | "Min" | "Relu":
            return OPS[y.op].evaluate(*inputs)
        case "Sub":
            return a - b[::-1]
        case "Neg":
            return -a[::-1]
        case "Abs":
            return _hull(abs(a), _uniform(y, 0, 0))
        case "Mul":
            return _product(a, b)
        case "Div" if is_integer(y.dtype):  # it rounds towards zero, and no divisor lies between 0 and 1
            return _product(a, _uniform(y, 0 if b.min() >= 0 else -1, 1)) / max(b.min(), 1)
        case "Rem":
            most = max(abs(b).max() - is_integer(y.dtype), 0)
            return _hull(a, _uniform(y, 0, 0)).clip(-most, most)
        case "BitAnd" if b.min() >= 0:
            return _uniform(y, 0, b.max())
        case "Select":
            return _hull(*inputs[1:])
        case "ReduceSum":
            return _overall(y, a) * (y.inputs[0].size // y.size)
        case "CumSum":
            return _product(_overall(y, a), _uniform(y, 1, y.shape[y.params["axis"]]))
        case "MatMul":
            b = np.expand_dims(b.mT if y.params.get("transpose_in1") else b, tuple(range(1, 1 + a.ndim - b.ndim)))
            if y.inputs[0].op == "Softmax":  # each result is a weighted mean of a column
                return _along(b, -2)
            return _product(_along(a, -2).mT, _along(b, -1)).mean(-2, keepdims=True) * y.inputs[0].shape[-1]
        case "Cast" if y.is_float and y.dtype.itemsize < 4:
            return run_step(y, inputs).astype(np.float64)
        case _ if y.is_a(Trait.CAST):
            return a if y.is_float else np.trunc(a)
        case _ if y.is_a(Trait.RESHUFFLE) and a.size > 2:
            return np.stack([moved(y, Graph().constant(end)).value for end in a])
        case "Concat":
            return _overall(y, *inputs)
        case "Pad" | "PoolAvg2d":
            return _overall(y, a, np.asarray(y.params.get("pad_constant_value", 0)))
        case _ if y.is_a(Kind.MOVEMENT, Kind.REDUCTION, Trait.AVERAGES, "PoolMax2d"):
            return _overall(y, a)
    return _of_float_function(y, inputs) if y.is_float else None


def _of_float_function(y: Tensor, inputs: list[Ends]) -> Ends | None:
    a = inputs[0]
    match y.op:
        case "Clip" | "Floor" | "Ceil" | "Round" | "Exp" | "Expm1" | "Softplus":  # none of them ever falls
            return OPS[y.op].evaluate(a, **y.params)
        case "Sqrt" | "Rsqrt" | "Log":
            return _hull(OPS[y.op].evaluate(np.where(a > 0, a, 0)))
        case "Div" if inputs[1].min() > 0 or inputs[1].max() < 0:
            return _product(a, 1 / inputs[1])
        case "ScatterRows" if not y.params["reduction"]:
            return _overall(y, a, inputs[2])
        case "Gelu" | "FineGelu" | "HardSwish":  # x times a gate between 0 and 1
            return _hull(a, _uniform(y, 0, 0))
        case _ if y.is_a(Trait.NORM):  # the squares of n normalised values add up to at most n
            count = y.size // y.shape[0] // y.params["group"] if y.op == "GroupNorm" else y.shape[-1]
            return _symmetric(y, math.sqrt(count) * abs(inputs[1]).max(0) + abs(inputs[2]).max(0))
    return None


def _of_layer(y: Tensor, weights: Array, x: Ends, biases: list[Ends]) -> Ends:
    """A product with constant weights: for each output channel, the sum of |weight| * |input|."""
    rows = (weights.mT if y.params.get("transpose_in1") else weights).reshape(-1, y.shape[-1])
    gain = None
    if y.op != "MatMul":
        sizes = abs(x).max()
    elif affine := _after_norm(y.inputs[0]):
        gain = np.resize(affine[0], len(rows))
        sizes = abs(affine[1])
    else:
        sizes = abs(x).reshape(-1, x.shape[-1]).max(0)
    sizes = np.resize(sizes, len(rows)).astype(rows.dtype)
    linear, squares = np.zeros((2, y.shape[-1]))
    step = max(WEIGHT_BLOCK // y.shape[-1], 1)
    for start in range(0, len(rows), step):
        block = np.abs(rows[start : start + step])
        linear += sizes[start : start + step] @ block
        if gain is not None:  # Cauchy-Schwarz: a normalised row of n values is at most sqrt(n) long
            squares += np.square(gain[start : start + step]) @ np.square(block, out=block)
    return _symmetric(y, linear + np.sqrt(squares * len(rows)) + sum(abs(bias).max(0) for bias in biases))


def _after_norm(x: Tensor, depth: int = 6) -> tuple[Array, Array] | None:
    """The constant gain and bias, if x = normalised rows * gain + bias."""
    if x.op in ("LayerNorm", "RmsNorm") and x.inputs[1].is_constant and x.inputs[2].is_constant:
        return x.inputs[1].value, x.inputs[2].value
    if not (depth and x.op in ("Reshape", "Mul", "Add") and x.inputs[0].shape[-1:] == x.shape[-1:]):
        return None
    if (found := _after_norm(x.inputs[0], depth - 1)) is None or x.op == "Reshape":
        return found
    if not (x.inputs[1].is_constant and x.inputs[1].size == x.inputs[1].shape[-1]):
        return None
    gain, bias = found
    vector = x.inputs[1].value.ravel()
    return (gain * vector, bias * vector) if x.op == "Mul" else (gain, bias + vector)


def _uniform(y: Tensor, low: float, high: float) -> Ends:
    return np.array([low, high], np.float64).reshape((2,) + (1,) * y.rank)


def _symmetric(y: Tensor, channels: Array) -> Ends:
    return _uniform(y, -1, 1) * channels


def _overall(y: Tensor, *parts: Ends) -> Ends:
    return _uniform(y, min(part.min() for part in parts), max(part.max() for part in parts))


def _along(ends: Ends, axis: int) -> Ends:
    return np.stack([ends[0].min(axis, keepdims=True), ends[1].max(axis, keepdims=True)])


def _hull(*parts: Ends) -> Ends:
    stacked = np.concatenate(np.broadcast_arrays(*parts))
    return np.stack([stacked.min(0), stacked.max(0)])


def _product(a: Ends, b: Ends) -> Ends:
    corners = a[:, None] * b
    return _hull(*np.where(np.isnan(corners), 0, corners))  # zero times an unbounded value is zero
