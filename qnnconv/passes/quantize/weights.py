"""Encodings for weights. They depend on nothing but the weights, so graphs that share those share the codes."""

import numpy as np

from qnnconv.graph import Array, Tensor
from qnnconv.graph import functions as fn
from qnnconv.graph.encoding import Encoding, requantize
from qnnconv.passes.optimize.affine import by_filter

BLOCK = 32  # input channels that share a scale, in 4-bit weights
BLOCK_STEPS = 16  # a block's scale is a multiple of its channel's, from 1 to this


def quantized_weights(layer: Tensor, bits: int) -> Tensor:
    """Four bits pay only in 1×1 convolutions, so other layers keep eight."""
    w = layer.inputs[1]
    if w.encoding:
        return w
    if bits == 4 and is_1x1(layer) and w.shape[2] % BLOCK == 0:
        return requantize(w, Encoding(block_scales(w.value, 2), np.asarray(0), 4, True))
    return requantize(w, per_channel(w.value, output_channel_axis(layer), bits if is_1x1(layer) else 8))


def is_1x1(layer: Tensor) -> bool:
    return layer.op == "Conv2d" and layer.params["group"] == 1 and layer.inputs[1].shape[:2] == (1, 1)


def output_channel_axis(layer: Tensor) -> int:
    return layer.inputs[1].rank - (2 if layer.params.get("transpose_in1") else 1)


def per_channel(values: Array, axis: int, bits: int) -> Encoding:
    others = tuple(each for each in range(values.ndim) if each != axis)
    return Encoding.symmetric(np.maximum(values.max(others, keepdims=True), -values.min(others, keepdims=True)), bits)


def corrected_bias(conv: Tensor, rounded: Tensor, input_means: Array) -> Tensor:
    """The bias that makes up for what rounding the weights adds to each output on average."""
    _, w, bias = conv.inputs
    shift = (w - rounded) * by_filter(conv.graph.constant(input_means, w.dtype), conv)
    return bias + fn.reduce("ReduceSum", shift, range(w.rank - 1), keep=False)


def block_scales(weights: Array, axis: int) -> Array:
    """4-bit scales for blocks along the axis of input channels, in the form that the HTP expands to 8 bits (LPBQ)."""
    blocks = weights.reshape(*weights.shape[:axis], -1, BLOCK, *weights.shape[axis + 1 :])
    wanted = np.maximum(blocks.max(axis + 1) / 7.5, blocks.min(axis + 1) / -8.5)  # half a step may be clipped
    unit = np.maximum(wanted.max(axis, keepdims=True), 1e-20) / BLOCK_STEPS
    return np.rint(wanted / unit).clip(1, BLOCK_STEPS) * unit
