"""Showing from the weights alone that nothing overflows, which spares running the model.

A bound is an array that broadcasts to its tensor and that no element's magnitude exceeds. Bounds grow fast from layer
to layer, so this succeeds where norms keep resetting them, and otherwise gives up within a few layers.
"""

import functools
import math
from collections.abc import Mapping

import numpy as np

from qnnconv.graph import Array, Graph, Tensor
from qnnconv.graph.cost import macs
from qnnconv.graph.ops import OPS, Kind
from qnnconv.graph.types import FP16_MAX
from qnnconv.passes.canonicalize.broadcasts import moved
from qnnconv.passes.canonicalize.mask_cases import RESHUFFLES

_WITHIN = {"Softmax": 1, "Sigmoid": 1, "Tanh": 1, "Erf": 1, "Sin": 1, "Cos": 1, "Sign": 1, "Atan": 2}
_NO_LARGER = ("CastIn", "CastOut", "Cast", "Neg", "Abs", "Relu", "Gelu", "HardSwish")
_AVERAGES = ("ReduceMean", "ReduceMax", "ReduceMin", "PoolMax2d", "PoolAvg2d", "ResizeBilinear")
_MACS_PER_WEIGHT = 100
_BLOCK = 2**18  # weights that are worked on at a time


def is_quantized(x: Tensor) -> bool:
    """Whether it is held as codes, or only exists inside an op that gives codes."""
    return (
        x.op == "FakeQuantize"
        or x.encoding is not None
        or (bool(x.readers) and all(y.op == "FakeQuantize" for y in x.readers))
    )


def worth_bounding(graph: Graph) -> bool:
    """Bounding reads every weight, which is also most of the cost of a run that uses each only a few times."""
    order = graph.order()
    weights = sum(x.size for x in order if x.is_constant and x.encoding is None)
    return weights < _BLOCK or sum(map(macs, order)) > _MACS_PER_WEIGHT * weights


def stays_within_fp16(graph: Graph, feeds: Mapping[str, Array]) -> bool:
    """True if nothing can overflow, for any inputs that are no larger than these. False means doubt."""
    bounds: dict[Tensor, Array] = {}
    with np.errstate(all="ignore"):
        for y in graph.order():
            if y.op == "Input":
                bounds[y] = _uniform(y, peak(feeds[str(y.name)]))
            elif y.op in ("FakeQuantize", "DequantizeLinear"):
                bounds[y] = _uniform(y, max(map(abs, y.params["encoding"].limits)))
            elif y.is_constant or is_quantized(y):
                continue
            elif y.is_float:
                bounds[y] = _bound(y, bounds)
            elif any(x.is_constant and x.is_float and np.isinf(_of(x, bounds)).any() for x in y.inputs):
                return False
            if y.is_float and y.op != "FakeQuantize" and not bounds[y].max() <= FP16_MAX:
                return False
    return True


def peak(value: Array) -> float:
    """The largest magnitude. NaNs do not count."""
    return max(float(np.fmax.reduce(value, None)), -float(np.fmin.reduce(value, None)), 0) if value.size else 0


def _uniform(like: Tensor, size: float) -> Array:
    return np.full((1,) * like.rank, size, np.float32)


def _of(x: Tensor, bounds: Mapping[Tensor, Array]) -> Array:
    if x.is_constant:
        value = x.value
        size = np.abs(value, dtype=np.float32) if x.size <= _BLOCK else _uniform(x, peak(value))
        return size if size.max() <= FP16_MAX else _uniform(x, math.inf)
    source = x
    while not source.is_float and source.op in (*RESHUFFLES, "CastIn"):
        source = source.inputs[0]
    return bounds.get(source, _uniform(x, 1 if x.dtype.kind == "b" else math.inf))


def _bound(y: Tensor, bounds: Mapping[Tensor, Array]) -> Array:
    if y.op in _WITHIN:
        return _uniform(y, _WITHIN[y.op])
    if y.op in ("MatMul", "Conv2d", "Conv3d", "TransposeConv2d") and y.inputs[1].is_constant:
        return _weighted(y, bounds).reshape((1,) * (y.rank - 1) + (-1,))
    if not any(x.is_float for x in y.inputs):
        return _uniform(y, _of(y.inputs[0], bounds).max() if y.op == "Cast" else math.inf)
    first, *rest = sizes = [_of(x, bounds) for x in y.inputs if x.is_float]
    match y.op:
        case op if op in _NO_LARGER:
            return first
        case op if op in RESHUFFLES:
            return moved(y, Graph().constant(first)).value
        case "Add" | "Sub":
            return first + rest[0]
        case "Mul":
            return first * rest[0]
        case "Max" | "Min" | "Select":
            return functools.reduce(np.maximum, sizes)
        case "Clip":
            low, high = y.params["min_value"], y.params["max_value"]
            return np.clip(first, max(low, -high, 0), max(-low, high))
        case "LayerNorm" | "RmsNorm" | "GroupNorm":
            count = y.size // y.shape[0] // y.params["group"] if y.op == "GroupNorm" else y.shape[-1]
            return (math.sqrt(count) * rest[0] + rest[1]).reshape((1,) * (y.rank - 1) + (-1,))
        case "MatMul" if not y.params.get("transpose_in1"):
            if y.inputs[0].op == "Softmax":
                return rest[0].max(-2, keepdims=True)
            products = first.max(-2, keepdims=True).mT * rest[0].max(-1, keepdims=True)
            return products.mean(-2, keepdims=True) * y.inputs[0].shape[-1]
        case op if op in _AVERAGES or OPS[op].kind is Kind.MOVEMENT:
            return _uniform(y, max(abs(y.params.get("pad_constant_value", 0)), *(size.max() for size in sizes)))
    return _uniform(y, math.inf)


def _weighted(y: Tensor, bounds: Mapping[Tensor, Array]) -> Array:
    """A bound for each output channel."""
    x, weights, *bias = y.inputs
    value, inputs = weights.value.mT if y.params.get("transpose_in1") else weights.value, _of(x, bounds)
    if y.op == "MatMul" and weights.rank > 2:
        return np.abs(value).sum(-2).max(keepdims=True) * inputs.max()
    rows, gain = value.reshape(-1, value.shape[-1]), None
    if y.op != "MatMul":
        offset = np.full(len(rows), inputs.max())
    elif normalised := _gain_and_bias(x):
        gain, offset = (np.broadcast_to(np.abs(vector), len(rows)) for vector in normalised)
    else:
        offset = np.broadcast_to(inputs.reshape(-1, inputs.shape[-1]).max(0), len(rows))
    linear, squares = np.zeros((2, rows.shape[1]), np.float32)
    for start in range(0, len(rows), step := max(_BLOCK // rows.shape[1], 1)):
        block = np.abs(rows[start : start + step])
        if block.max() > FP16_MAX:
            return np.full(1, math.inf)
        linear += offset[start : start + step] @ block
        if gain is not None:  # a normalised row is at most sqrt(n) long
            squares += np.square(gain[start : start + step]) @ np.square(block, out=block)
    return linear + np.sqrt(squares * len(rows)) + sum(_of(each, bounds) for each in bias)


def _gain_and_bias(x: Tensor, depth: int = 6) -> tuple[Array, Array] | None:
    """For x = normalised rows * gain + bias."""
    if x.op in ("LayerNorm", "RmsNorm") and x.inputs[1].is_constant and x.inputs[2].is_constant:
        return x.inputs[1].value, x.inputs[2].value
    if not (depth and x.op in ("Reshape", "Mul", "Add") and x.inputs[0].shape[-1:] == x.shape[-1:]):
        return None
    if (found := _gain_and_bias(x.inputs[0], depth - 1)) is None or x.op == "Reshape":
        return found
    if not (x.inputs[1].is_constant and x.inputs[1].size == x.inputs[1].shape[-1]):
        return None
    (gain, bias), vector = found, x.inputs[1].value.ravel()
    return (gain * vector, bias * vector) if x.op == "Mul" else (gain, bias + vector)
