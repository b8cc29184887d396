"""Clearing away the QDQ pairs that stand between a quantized graph and the rewrites."""

import numpy as np

from qnnconv.graph import Graph, Tensor
from qnnconv.graph.encoding import Encoding
from qnnconv.graph.graph import latest
from qnnconv.graph.rewrite import Rules, rewrite
from qnnconv.passes.canonicalize import dynamic_quantization, qdq_affine, qdq_integers

# Calibration cuts each tensor's tails a little differently. A range that is this much short is no deliberate clip.
RANGE_SLACK = 0.1

rules = Rules(qdq_integers.rules, dynamic_quantization.rules, qdq_affine.rules)


def recognise_across_qdq(graph: Graph, recognisers: Rules) -> bool:
    """Find decomposed norms and activations whose every step is quantized. Returns whether there were any QDQ pairs.

    The QDQ pairs are lifted while the rules run, and put back on the tensors that remain. So a formula that becomes one
    op keeps the encodings at its two ends, and is no longer rounded inside.
    """
    pairs = [tensor for tensor in graph.order() if tensor.op == "FakeQuantize" and _can_be_lifted(tensor)]
    if not pairs:
        return False
    for qdq in pairs:
        graph.replace(qdq, qdq.inputs[0])
    rewrite(graph, recognisers)
    for qdq in pairs:
        if (x := latest(qdq)).readers:
            with graph.at(qdq.origin):
                qdq.successor = graph.insert_after(x, "FakeQuantize", **qdq.params)
    return True


def _can_be_lifted(qdq: Tensor) -> bool:
    x = qdq.inputs[0]
    stands_for_relu = x.op == "Sub" and qdq.params["encoding"].limits[0] == 0  # centred values have both signs
    return x.has_one_reader and x.op != "FakeQuantize" and not stands_for_relu


@rules("FakeQuantize")
def round_once(outer: Tensor) -> Tensor | None:
    """FakeQuantize(FakeQuantize(x, fine), coarse) -> FakeQuantize(x, coarse). It differs by at most one step."""
    inner, coarse = outer.inputs[0], outer.params["encoding"]
    if inner.op != "FakeQuantize" or not inner.has_one_reader:
        return None
    fine = inner.params["encoding"]
    # Two calibrations of the same values give scales that differ slightly, hence the 2%.
    is_hidden = fine.scale <= coarse.scale * 1.02 and _reaches(fine.limits, coarse, float(coarse.scale))
    return outer.with_inputs(inner.inputs[0]) if is_hidden else None


@rules("Mul")
def merge_factors_across_qdq(y: Tensor) -> Tensor | None:
    """FakeQuantize(x * a) * b -> FakeQuantize(x * (a * b)), with the encoding scaled by b."""
    match y.inputs:
        case [Tensor("FakeQuantize", [Tensor("Mul", [x, first]) as step]) as qdq, second] if first.scalar is not None:
            if (second.scalar or 0) > 0 and qdq.has_one_reader and step.has_one_reader and y.shape == qdq.shape:
                encoding = qdq.params["encoding"].scaled(second.scalar)
                return (x * (first * second)).apply("FakeQuantize", encoding=encoding)
    return None


@rules("Slice")
def slice_projection_before_qdq(piece: Tensor) -> Tensor | None:
    """Slice(FakeQuantize(Conv2d(x))) -> FakeQuantize(Slice(Conv2d(x))), so that a merged projection can be split."""
    match piece.inputs[0]:
        case Tensor("FakeQuantize", [Tensor("Conv2d") as conv]) as qdq if conv.shape[:3] == piece.shape[:3]:
            parts = list(qdq.readers)
            if conv.has_one_reader and all(part.op == "Slice" for part in parts):
                for other in parts:  # all at once, since the split needs to see every part
                    if other is not piece:
                        piece.graph.replace(other, qdq.with_inputs(other.with_inputs(conv)))
                return qdq.with_inputs(piece.with_inputs(conv))
    return None


@rules("FakeQuantize")
def join_layer_and_its_constants(outer: Tensor) -> Tensor | None:
    """FakeQuantize(FakeQuantize(layer) + c) -> FakeQuantize(layer + c), and likewise for a factor c.
    Exporters write a layer's bias, and a norm's gain, as nodes of their own, and quantizers round in between."""
    match outer.inputs[0]:
        case Tensor("Add" | "Mul", [Tensor("FakeQuantize", [layer]) as inner, constant]) as step:
            is_vector = constant.is_constant and constant.size == constant.shape[-1]
        case _:
            return None
    if not (is_vector and step.has_one_reader and inner.has_one_reader):
        return None
    between = inner.params["encoding"]
    low, high = between.limits
    if between.bits < 8 or not low < 0 < high:  # it may stand for a Relu
        return None
    if not (_lacks_constants(layer, step.op) and layer.shape == step.shape):
        return None
    ends = np.stack([step.with_inputs(constant, float(end)).value for end in (low, high)])
    after = outer.params["encoding"]
    if not _reaches((ends.min(), ends.max()), after, RANGE_SLACK * np.ptp(after.limits)):
        return None
    return outer.with_inputs(step.with_inputs(layer, constant))


def _lacks_constants(layer: Tensor, op: str) -> bool:
    match layer:
        case Tensor("LayerNorm" | "RmsNorm", [_, gain, bias]):
            return bias.scalar == 0 and (op == "Add" or gain.scalar == 1)
        case Tensor("Mul", [Tensor("LayerNorm" | "RmsNorm") as norm, gain]):
            return op == "Add" and gain.is_constant and _lacks_constants(norm, "Mul")
        case Tensor("MatMul", [_, w]):
            return op == "Add" and w.is_constant
    return False


def _reaches(limits: tuple[float, float], encoding: Encoding, slack: float) -> bool:
    low, high = encoding.limits
    return bool(limits[0] <= low + slack and limits[1] >= high - slack)
