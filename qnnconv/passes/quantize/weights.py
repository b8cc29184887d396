"""Encodings for weights. They depend on nothing but the weights, so graphs that share those share the codes."""

import numpy as np

from qnnconv.graph import Array, Tensor
from qnnconv.graph import functions as fn
from qnnconv.graph.encoding import Encoding, requantize
from qnnconv.passes.optimize.affine import by_filter

BLOCK = 32  # input channels that share a scale, in 4-bit weights
BLOCK_STEPS = 16  # a block's scale is a multiple of its channel's, from 1 to this


def quantized_weights(product: Tensor, bits: int) -> Tensor:
    """Four bits pay only in 1×1 convolutions, so others keep eight."""
    w = product.inputs[1]
    if w.encoding:
        return w
    pointwise = product.op == "Conv2d" and product.params["group"] == 1 and w.shape[:2] == (1, 1)
    if bits == 4 and pointwise and w.shape[2] % BLOCK == 0:
        return requantize(w, Encoding(weight_blocks(w.value[0, 0])[None, None], np.asarray(0), 4, True))
    channel = w.rank - (2 if product.params.get("transpose_in1") else 1)
    return requantize(w, per_channel(w.value, channel, bits if pointwise else 8))


def per_channel(values: Array, axis: int, bits: int) -> Encoding:
    others = tuple(each for each in range(values.ndim) if each != axis)
    return Encoding.symmetric(np.maximum(values.max(others, keepdims=True), -values.min(others, keepdims=True)), bits)


def corrected_bias(conv: Tensor, rounded: Tensor, input_means: Array) -> Tensor:
    """The bias that makes up for what rounding the weights adds to each output on average."""
    _, w, bias = conv.inputs
    shift = (w - rounded) * by_filter(conv.graph.constant(input_means, w.dtype), conv)
    return bias + fn.reduce("ReduceSum", shift, range(w.rank - 1), keep=False)


def weight_blocks(matrix: Array) -> Array:
    """4-bit scales for [inputs, outputs], in the form that the HTP expands to 8 bits (LPBQ)."""
    blocks = matrix.reshape(-1, BLOCK, matrix.shape[1])
    wanted = np.maximum(blocks.max(1) / 7.5, blocks.min(1) / -8.5)  # the extreme may be cut by half a step
    unit = np.maximum(wanted.max(0), 1e-20) / BLOCK_STEPS
    return np.rint(wanted / unit).clip(1, BLOCK_STEPS) * unit
