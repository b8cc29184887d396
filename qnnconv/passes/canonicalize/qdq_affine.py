"""Folding scalar factors and offsets that stand between QDQ pairs, where each would cost a pass over the data."""

from typing import NamedTuple

import numpy as np

from qnnconv.graph import Array, Tensor
from qnnconv.graph import functions as fn
from qnnconv.graph.encoding import Encoding
from qnnconv.graph.formulas import find_formula, run_step
from qnnconv.graph.rewrite import Rules, either_order
from qnnconv.passes.canonicalize.qdq_integers import known_encoding

MAX_GATE = 8  # ops in a hard-swish's gate: an Add, a Clip and a Mul, each with a QDQ pair, and two to spare

rules = Rules()


class _Affine(NamedTuple):
    """x * factor + offset"""

    x: Tensor
    factor: float = 1.0
    offset: float = 0.0


@rules("FakeQuantize")
def recognise_quantized_hard_swish(y: Tensor) -> Tensor | None:
    """FakeQuantize(x * gate(x)) -> FakeQuantize(HardSwish(x)).
    Quantizers leave the gate's Clip to a FakeQuantize, so the gate is recognised by its values at the codes of x."""
    product, encoding = y.inputs[0], y.params["encoding"]
    if product.op != "Mul" or not product.has_one_reader:
        return None
    for x, gate in either_order(product):
        if x.op != "FakeQuantize" or gate.op != "FakeQuantize" or x.shape != gate.shape:
            continue
        if (top := _hard_sigmoid_top(gate, x)) is not None:
            swish = x.apply("HardSwish").apply("FakeQuantize", encoding=encoding.scaled(1 / top))
            return swish if top == 1 else y.with_inputs(swish * top)
    return None


def _hard_sigmoid_top(gate: Tensor, x: Tensor) -> int | None:
    """1 if `gate` is HardSigmoid(x), and 6 if it is Relu6(x + 3), to within one of its steps and half a percent."""
    formula = find_formula(gate, lambda y: y is not x and all(c.is_constant for c in y.inputs[1:]), MAX_GATE)
    if formula is None or formula.argument is not x:
        return None
    low, high = x.params["encoding"].limits
    probes = x.params["encoding"].fake_quantize(np.linspace(low, high, 256))
    values = formula.at(probes, _run_unrounded)
    for top in (1, 6):
        if abs(values - top * np.clip(probes / 6 + 0.5, 0, 1)).max() <= min(gate.params["encoding"].scale, top / 200):
            return top
    return None


def _run_unrounded(y: Tensor, inputs: list[Array]) -> Array:
    return inputs[0].clip(*y.params["encoding"].limits) if y.op == "FakeQuantize" else run_step(y, inputs)


@rules("Add")
def shift_bias_through_qdq(y: Tensor) -> Tensor | None:
    """FakeQuantize(Conv2d(x, w, b)) + c -> FakeQuantize(Conv2d(x, w, b + c)), with the zero point moved by c."""
    match y.inputs:
        case [Tensor("FakeQuantize", [Tensor("Conv2d", [x, w, bias]) as conv]) as qdq, offset]:
            is_private = qdq.has_one_reader and conv.has_one_reader
        case _:
            return None
    if offset.scalar is None or not (is_private and bias.is_constant and y.shape == conv.shape):
        return None
    old = qdq.params["encoding"]
    zero_point = old.zero_point - round(offset.scalar / float(old.scale))
    if old.bits < 8 or not old.codes[0] <= zero_point <= old.codes[1] or min(map(abs, old.limits)) == 0:
        return None  # after a Relu, half the values would be off by the zero point's rounding
    shifted = Encoding(old.scale, zero_point, old.bits, old.signed)
    return conv.with_inputs(x, w, bias + offset.scalar).apply("FakeQuantize", encoding=shifted)


@rules("Conv2d")
def fold_quantized_scalars_into_conv(conv: Tensor) -> Tensor | None:
    """Conv2d(FakeQuantize(x * a + c), w, b) -> Conv2d(x, w * a, b + sum(w) * c), if x is quantized as finely."""
    qdq, w, bias = conv.inputs
    only_convolved = qdq.op == "FakeQuantize" and all(reader.op == "Conv2d" for reader in qdq.readers)
    if not (only_convolved and w.is_constant and bias.is_constant):
        return None
    x, factor, offset = _peeled(qdq)
    if offset and np.any(conv.params["pad_amount"]):  # a bias cannot stand for it, as the padding has no offset
        shifted = (x + offset / factor).apply("FakeQuantize", encoding=qdq.params["encoding"].scaled(1 / factor))
        return None if factor == 1 else conv.with_inputs(shifted, w * factor, bias)
    if x is qdq:
        return None
    moved = bias + fn.reduce("ReduceSum", w, range(3), keep=False) * offset if offset else bias
    return conv.with_inputs(x, w * factor, moved)


def _peeled(y: Tensor, reach: int = 4) -> _Affine:
    """`y` as a function of an earlier quantized tensor, through QDQ pairs that neither clip nor coarsen it."""
    match y:
        case Tensor("FakeQuantize", [Tensor("Mul" | "Add" as op, [x, c]) as step]) if reach and x.shape == y.shape:
            before, after = known_encoding(x), y.params["encoding"]
        case _:
            return _Affine(y)
    if (number := c.scalar) is None or before is None or before.bits != after.bits or (op == "Mul" and number <= 0):
        return _Affine(y)
    factor, offset = (number, 0.0) if op == "Mul" else (1.0, number)
    low, high = (end * factor + offset for end in before.limits)
    step_size = float(after.scale)
    unclipped = after.limits[0] - step_size <= low and high <= after.limits[1] + step_size
    if not (unclipped and step.has_one_reader and step_size <= 1.5 * factor * before.scale):
        return _Affine(y)
    inner = _peeled(x, reach - 1) if x.has_one_reader else _Affine(x)
    return _Affine(inner.x, inner.factor * factor, inner.offset * factor + offset)
