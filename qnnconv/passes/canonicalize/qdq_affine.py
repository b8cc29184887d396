"""Scalar factors and offsets between QDQ pairs. Each costs a pass over the data, and mostly only renames the codes."""

from typing import NamedTuple

import numpy as np

from qnnconv.graph import Array, Tensor
from qnnconv.graph import functions as fn
from qnnconv.graph.encoding import Encoding
from qnnconv.graph.ops import OPS, Kind
from qnnconv.graph.rewrite import Rules, either_order
from qnnconv.passes.canonicalize.qdq_integers import held_encoding

MAX_GATE = 8  # ops, QDQ pairs included

rules = Rules()


class _Affine(NamedTuple):
    """x * factor + offset"""

    x: Tensor
    factor: float = 1.0
    offset: float = 0.0


@rules("FakeQuantize")
def recognise_quantized_hard_swish(y: Tensor) -> Tensor | None:
    """Quantizers leave the gate's Clip to a FakeQuantize, so it is known by its values at its input's codes."""
    product, encoding = y.inputs[0], y.params["encoding"]
    if product.op != "Mul" or not product.has_one_reader:
        return None
    for x, gate in either_order(product):
        if x.op != "FakeQuantize" or gate.op != "FakeQuantize" or x.shape != gate.shape:
            continue
        held = x.params["encoding"]
        probes = held.fake_quantize(np.linspace(held.limits[0], held.limits[1], 256))
        if (values := _gate_values(gate, x, probes, MAX_GATE)) is None:
            continue
        for top in (1, 6):
            if abs(values - top * np.clip(probes / 6 + 0.5, 0, 1)).max() <= min(
                gate.params["encoding"].scale, top / 200
            ):
                swish = x.apply("HardSwish").apply("FakeQuantize", encoding=encoding.scaled(1 / top))
                return swish if top == 1 else y.with_inputs(swish * top)
    return None


def _gate_values(gate: Tensor, x: Tensor, probes: Array, reach: int) -> Array | None:
    if gate is x:
        return probes
    if not (reach and gate.inputs and OPS[gate.op].kind is Kind.ELEMENTWISE):
        return None
    others = [np.asarray(each.scalar) for each in gate.inputs[1:] if each.scalar is not None]
    first = _gate_values(gate.inputs[0], x, probes, reach - 1) if len(others) == len(gate.inputs) - 1 else None
    if first is None:
        return None
    if gate.op == "FakeQuantize":  # its clipping matters here, and not its rounding
        return np.clip(first, *gate.params["encoding"].limits)
    return OPS[gate.op].run([first, *others], gate.params, gate.dtype)


@rules("Add")
def shift_bias_through_snap(y: Tensor) -> Tensor | None:
    """The FakeQuantize moves with the values, and so clips the same ones."""
    match y.inputs:
        case [Tensor("FakeQuantize", [Tensor("Conv2d", [x, w, bias]) as conv]) as snap, offset] if (
            offset.scalar is not None
        ):
            if not (snap.has_one_reader and conv.has_one_reader and bias.is_constant and y.shape == conv.shape):
                return None
        case _:
            return None
    old = snap.params["encoding"]
    zero_point = old.zero_point - round(offset.scalar / float(old.scale))
    if old.bits < 8 or not old.codes[0] <= zero_point <= old.codes[1] or min(map(abs, old.limits)) == 0:
        return None  # after a Relu, half the values would be off by the zero point's rounding
    shifted = Encoding(old.scale, zero_point, old.bits, old.signed)
    return conv.with_inputs(x, w, bias + offset.scalar).apply("FakeQuantize", encoding=shifted)


@rules("Conv2d")
def fold_snapped_scalars_into_conv(conv: Tensor) -> Tensor | None:
    snap, w, bias = conv.inputs
    if (
        snap.op != "FakeQuantize"
        or not (w.is_constant and bias.is_constant)
        or any(r.op != "Conv2d" for r in snap.readers)
    ):
        return None
    x, factor, offset = _peeled(snap)
    if offset and np.any(conv.params["pad_amount"]):  # the padding would be owed the offset too
        shifted = (x + offset / factor).apply("FakeQuantize", encoding=snap.params["encoding"].scaled(1 / factor))
        return None if factor == 1 else conv.with_inputs(shifted, w * factor, bias)
    if x is snap:
        return None
    moved = bias + fn.reduce("ReduceSum", w, range(3), keep=False) * offset if offset else bias
    return conv.with_inputs(x, w * factor, moved)


def _peeled(y: Tensor, reach: int = 4) -> _Affine:
    """`y` as a function of an earlier quantized tensor, through QDQ pairs that neither clip nor coarsen it."""
    match y:
        case Tensor("FakeQuantize", [Tensor("Mul" | "Add" as op, [x, constant]) as step]) if (
            reach and x.shape == y.shape
        ):
            number, before, after = constant.scalar, held_encoding(x), y.params["encoding"]
        case _:
            return _Affine(y)
    if number is None or before is None or before.bits != after.bits or (op == "Mul" and number <= 0):
        return _Affine(y)
    factor, offset = (number, 0.0) if op == "Mul" else (1.0, number)
    (low, high), step_size = (end * factor + offset for end in before.limits), float(after.scale)
    unclipped = after.limits[0] - step_size <= low and high <= after.limits[1] + step_size
    if not (unclipped and step.has_one_reader and step_size <= 1.5 * factor * before.scale):
        return _Affine(y)
    inner = _peeled(x, reach - 1) if x.has_one_reader else _Affine(x)
    return _Affine(inner.x, inner.factor * factor, inner.offset * factor + offset)
