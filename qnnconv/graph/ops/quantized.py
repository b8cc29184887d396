"""Ops about integer codes."""

import numpy as np

from qnnconv.graph.encoding import Encoding
from qnnconv.graph.ops.definition import OPS, Kind, OpDef, same_shape
from qnnconv.graph.types import Array


def _snap(x: Array, encoding: Encoding) -> Array:
    lowest = -(2 ** (encoding.bits - 1)) if encoding.signed else 0
    codes = np.clip(np.rint(x / encoding.scale) + encoding.zero_point, lowest, lowest + 2**encoding.bits - 1)
    return (codes - encoding.zero_point) * encoding.scale


# Quantize and dequantize in one, by a per-tensor encoding. To rewrites it is an activation like any other, so none
# can lose its rounding or clipping. Lowering turns it into the encoding of an integer tensor.
OPS["Snap"] = OpDef(None, Kind.ELEMENTWISE, same_shape, _snap)
