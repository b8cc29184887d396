"""Ops about integer codes. Their encodings are per tensor."""

import numpy as np

from qnnconv.graph.ops.definition import OPS, Kind, OpDef, same_shape
from qnnconv.graph.types import INT32, INT64, Array

# A QDQ pair as one op. To rewrites it is an activation like any other, so none can lose its rounding or
# clipping. Legalization turns it into the encoding of an integer tensor.
OPS["FakeQuantize"] = OpDef(None, Kind.ELEMENTWISE, same_shape, lambda x, encoding: encoding.fake_quantize(x))

# Where the model handles the codes themselves. Most pairs of these cancel, and leave a FakeQuantize.
OPS["QuantizeLinear"] = OpDef(None, Kind.ELEMENTWISE, same_shape, lambda x, encoding, dtype: encoding.quantize(x))
OPS["DequantizeLinear"] = OpDef(None, Kind.ELEMENTWISE, same_shape, lambda x, encoding, dtype: encoding.dequantize(x))

# A byte for each value, by a scale and a zero point that are computed from the span of all of them.
OPS["DynamicQuantizeLinear"] = OpDef(
    None,
    Kind.OTHER,
    same_shape,
    lambda x, scale, zero_point, span, dtype: np.clip(np.rint(x / scale) + zero_point, 0, 255),
)

# What legalization puts between floats and codes, and between two encodings.
OPS["Quantize"] = OpDef("Quantize", Kind.OTHER, same_shape, lambda x, **_: x)
OPS["Dequantize"] = OpDef("Dequantize", Kind.OTHER, same_shape, lambda x, **_: x)
OPS["Convert"] = OpDef("Convert", Kind.OTHER, same_shape, lambda x, **_: x)

WINDOW_STEPS = 2**16 - 1


def _window(x: Array, start: int, bits: int) -> Array:
    steps = np.rint(np.nan_to_num(x.astype(np.float64), nan=np.inf) * 2.0**bits)
    return np.clip(steps - start, 0, WINDOW_STEPS)


# How many steps of 2**-bits an input lies above `start` such steps. It reads the input itself, not its CastIn.
OPS["InputWindow"] = OpDef(None, Kind.OTHER, same_shape, _window, dtype=INT32)

# Whole numbers of 16 bits times a step, for a float32 output alone. Dequantizing them there reaches beyond int32.
OPS["OutputWindow"] = OpDef(None, Kind.OTHER, same_shape, lambda x, step: x.astype(np.int64) * step, dtype=INT64)
