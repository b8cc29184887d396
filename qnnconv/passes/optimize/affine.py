"""Folding constant scales, offsets and padding, BatchNorm's among them, into the weights beside them."""

import numpy as np

from qnnconv.graph import Tensor, Trait
from qnnconv.graph import functions as fn
from qnnconv.graph.rewrite import Rules, either_order
from qnnconv.graph.scaling import push_factor
from qnnconv.graph.types import FP16_MAX, FP16_SMALLEST_NORMAL

# Beyond this a folded factor could push weights out of fp16's normal range, or an offset could swamp its partner.
MAX_FOLDED = 2.0**10
MIN_PEAK = 4 * FP16_SMALLEST_NORMAL  # of weights that a factor shrinks; most of them are then still normal numbers
MAX_MOVED = 32  # a divisor that changes operands; attention's is the root of a head's depth, or that root's root
MAX_WEIGHTS_DEPTH = 10  # ops between a scalar and the weights that take it

rules = Rules()
finishing = Rules()  # for graphs that stay float


@rules("Mul", "Add")
def merge_constants(y: Tensor) -> Tensor | None:
    """x * a * b -> x * (a * b), likewise for Add, and (x + a) * b -> x * b + a * b. So Mul comes before Add."""
    match y:
        case Tensor(outer, [Tensor("Mul" | "Add" as inner, [x, a]) as step, b]) if _mergeable(step, a, b):
            if outer == inner and _is_moderate(merged := y.with_inputs(a, b), outer):
                return y.with_inputs(x, merged)
            if (inner, outer) == ("Add", "Mul") and _is_moderate(b) and _is_moderate(a * b, "Add"):
                return x * b + a * b
    return None


@rules("Mul", "Add")
def fold_into_producer(y: Tensor) -> Tensor | None:
    """layer(x, w, b) * c -> layer(x, w * c, b * c), and layer(x, w, b) + c -> layer(x, w, b + c)."""
    layer, constant = y.inputs
    if not (has_weights(layer) and layer.has_one_reader and _is_per_channel(constant, layer)):
        return None
    x, w, bias = layer.inputs
    vector = constant.reshape((constant.size,))
    if y.op == "Add":
        return layer.with_inputs(x, w, bias + vector) if _fits(bias + vector) else None
    return _scaled_layer(layer, vector)


@rules("Mul")
def fold_scalar_upstream(y: Tensor) -> Tensor | None:
    """f(layer(x, w, b)) * s -> f(layer(x, w * s, b * s)), for ops f that a scalar commutes with."""
    x, factor = y.inputs
    if not y.is_float or factor.scalar is None or x.shape != y.shape or not _is_moderate(factor):
        return None
    if (scaled := _scaled_for_free(x, factor.scalar, MAX_WEIGHTS_DEPTH)) is not None:
        return scaled
    # (q @ k) * s -> (q * s) @ k, because the HTP cannot fuse attention with a Mul before its Softmax.
    if x.op == "MatMul" and x.has_one_reader and x.inputs[0].size <= x.size and abs(factor.scalar) < 1:
        return x.with_inputs(x.inputs[0] * factor.scalar, x.inputs[1])
    return None


@rules("MatMul")
def scale_the_smaller_operand(y: Tensor) -> Tensor | None:
    """a @ view(b * s) -> (a * s) @ view(b), where `a` is far smaller, as one token's query is beside its cache."""
    a, b = y.inputs
    views = [b]
    while views[-1].is_a(Trait.VIEW) and views[-1].has_one_reader:
        views.append(views[-1].inputs[0])
    scaled = views.pop()
    if scaled.op != "Mul" or not scaled.has_one_reader or not y.is_float or 4 * a.size > b.size:
        return None
    b, factor = scaled.inputs
    if not 1 / MAX_MOVED <= abs(factor.scalar or 0) <= 1 or b.shape != scaled.shape:
        return None
    for view in reversed(views):
        b = view.with_inputs(b)
    return y.with_inputs(a * (factor.scalar or 0), b)


@rules("Conv2d", "Conv3d")
def fold_into_consumer(conv: Tensor) -> Tensor | None:
    """Conv(x * c, w) -> Conv(x, w * c), and Conv(x + c, w, b) -> Conv(x, w, b + sum(w * c))."""
    step, w, bias = conv.inputs
    if step.op not in ("Mul", "Add") or not all(_can_take(reader, step) for reader in step.readers):
        return None
    x, constant = step.inputs
    if not (x.shape == step.shape and _is_per_channel(constant, x) and _is_moderate(constant, step.op)):
        return None
    weighted = w * by_filter(constant, conv)
    if step.op == "Mul":
        return conv.with_inputs(x, weighted, bias) if _can_scale(w, by_filter(constant, conv)) else None
    shifted = bias + fn.reduce("ReduceSum", weighted, range(w.rank - 1), keep=False)
    if not _fits(shifted):
        return None
    if np.any(pads := conv.params["pad_amount"]):  # padding with minus the offset still adds nothing, and is free
        x = fn.pad(x, ((0, 0), *pads, (0, 0)), -constant.value.item())
    return conv.with_inputs(x, w, shifted, pad_amount=((0, 0),) * len(pads))


@finishing("Conv2d")
def fold_norm_into_consumer(conv: Tensor) -> Tensor | None:
    """Conv(LayerNorm(x, g, c), w, b) -> Conv(LayerNorm(x), w * g, b + sum(w * c)), which leaves less to fetch."""
    norm, w, bias = conv.inputs
    if norm.op != "LayerNorm" or not norm.has_one_reader or not (has_weights(norm) and has_weights(conv)):
        return None
    x, gain, offset = norm.inputs
    if (gain.scalar, offset.scalar) == (1, 0) or np.any(conv.params["pad_amount"]) or w.encoding:
        return None
    shifted = bias + fn.reduce("ReduceSum", w * by_filter(offset, conv), range(3), keep=False)
    if not (_can_scale(w, by_filter(gain, conv)) and _fits(shifted)):
        return None
    return conv.with_inputs(fn.normalise(norm.op, x, **norm.params), w * by_filter(gain, conv), shifted)


@rules("Pad")
def scale_after_padding(padded: Tensor) -> Tensor | None:
    """Pad(x * s) -> Pad(x) * s, which brings the factor next to the convolution that can take it."""
    match padded.inputs[0]:
        case Tensor("Mul", [x, factor]) as scaled if scaled.has_one_reader and factor.scalar and x.is_float:
            fill = padded.params["pad_constant_value"] / factor.scalar
            if abs(fill) <= MAX_FOLDED and all(_can_take(reader, scaled) for reader in padded.readers):
                return padded.with_inputs(x, pad_constant_value=fill) * factor.scalar
    return None


@rules("Add")
def factor_out_gate(y: Tensor) -> Tensor | None:
    """x + x * gate -> x * (gate + 1), for a small gate: one pass over x rather than two."""
    for x, gated in either_order(y):
        if gated.op == "Mul" and gated.has_one_reader and x in gated.inputs and y.is_float:
            gate = gated.inputs[1] if gated.inputs[0] is x else gated.inputs[0]
            if 4 * gate.size <= x.size and gate.op in ("Clip", "Sigmoid"):  # near 1, so the sum loses nothing
                return x * (gate + 1)
    return None


@rules("Conv2d")
def fold_padding(conv: Tensor) -> Tensor | None:
    """Conv(Pad(x)) with zeros -> Conv(x) with more padding of its own, if that stays smaller than the window."""
    padded, w, bias = conv.inputs
    if padded.op != "Pad" or padded.params.get("pad_constant_value") != 0:
        return None
    batch, *spatial, channels = padded.params["pad_amount"]
    totals = tuple((a + c, b + d) for (a, b), (c, d) in zip(spatial, conv.params["pad_amount"]))
    if any(batch + channels) or any(max(pads) >= taps for pads, taps in zip(totals, w.shape)):
        return None
    return conv.with_inputs(padded.inputs[0], w, bias, pad_amount=totals)


def _mergeable(step: Tensor, a: Tensor, b: Tensor) -> bool:
    small = a.is_constant and b.is_constant and max(a.size, b.size) <= max(step.shape, default=1)
    return step.is_float and step.has_one_reader and small and (a.shape == b.shape or 1 in (a.size, b.size))


def _is_moderate(constant: Tensor, op: str = "Mul") -> bool:
    largest = np.abs(constant.value).max()
    return bool(largest <= MAX_FOLDED and (op == "Add" or largest >= 1 / MAX_FOLDED))


def _fits(constant: Tensor) -> bool:
    return bool(np.abs(constant.value).max() <= FP16_MAX)


def _can_scale(w: Tensor, factor: Tensor) -> bool:
    """Whether fp16 holds the weights times the factor as well as it holds the weights."""
    if w.encoding is not None:  # the factor goes into the scale of their codes
        return True
    weights, factors = w.value, np.abs(factor.value)
    shared = tuple(axis for axis in range(w.rank) if ((1,) * w.rank + factor.shape)[axis - w.rank] == 1)
    peaks = np.maximum(weights.max(shared, keepdims=True), -weights.min(shared, keepdims=True))
    return bool(min(peaks.max(), MIN_PEAK) / 2 <= (peaks * factors).max() <= FP16_MAX)


def _scaled_layer(layer: Tensor, factor: Tensor) -> Tensor | None:
    x, w, bias = layer.inputs
    return layer.with_inputs(x, w * factor, bias * factor) if _can_scale(w, factor) and _fits(bias * factor) else None


def has_weights(layer: Tensor) -> bool:
    """Whether it is a convolution or a norm, with constant weights and a constant bias for its last axis."""
    is_layer = layer.is_a(Trait.PRODUCT, Trait.NORM) and layer.op != "MatMul"
    return is_layer and layer.inputs[1].is_constant and layer.inputs[2].is_constant


def _is_per_channel(constant: Tensor, x: Tensor) -> bool:
    is_vector = constant.is_constant and x.is_float and constant.size == constant.shape[-1]
    return is_vector and constant.size in (1, x.shape[-1])


def _can_take(conv: Tensor, step: Tensor) -> bool:
    """Whether a Mul or an Add folds into this reader. Padding has one value, so it can make up for only one offset."""
    if conv.op not in ("Conv2d", "Conv3d") or not has_weights(conv):
        return False
    is_padded = np.any(conv.params["pad_amount"])
    return step.op == "Mul" or not is_padded or (step.inputs[1].size == 1 and conv.op == "Conv2d")


def by_filter(per_input: Tensor, conv: Tensor) -> Tensor:
    """A value for each input channel, arranged to broadcast against the weights."""
    group, (inputs, outputs) = conv.params["group"], conv.inputs[1].shape[-2:]
    if per_input.size == 1 or group == 1:
        return per_input.reshape((per_input.size, 1))
    grouped = per_input.reshape((group, inputs, 1)).transpose((1, 0, 2))
    return fn.tile(grouped, (1, 1, outputs // group)).reshape((inputs, outputs))


def _scaled_for_free(x: Tensor, factor: float, reach: int) -> Tensor | None:
    """`x * factor` with no op added, by scaling weights further up."""
    if x.is_constant:
        fits = _is_moderate(x * factor) if x.scalar else _can_scale(x, x.graph.constant(factor, x.dtype))
        return x * factor if fits else None
    if not x.has_one_reader or not reach:
        return None
    if has_weights(x):
        return _scaled_layer(x, x.graph.constant(factor, x.dtype))
    further = reach if x.op == "FakeQuantize" else reach - 1  # so that a QDQ model folds as a float model does
    return push_factor(x, factor, lambda each: _scaled_for_free(each, factor, further))
