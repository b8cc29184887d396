"""Making up for what constants lose when they are rounded to fp16."""

import numpy as np

from qnnconv.graph import Array, Tensor
from qnnconv.graph.rewrite import Rules
from qnnconv.graph.types import FP16_MAX, FP16_SMALLEST_NORMAL
from qnnconv.passes.optimize.affine import has_weights

MAX_WEIGHTS = 2**18  # in wider layers a bias is a small part of each sum
DOMINANT = 0.5  # a bias is large from this share of its filter's norm
# The fused HardSwish is x * (0.166626 * x + 0.50014). Stretching x by this much brings the first factor to a sixth.
HARD_SWISH_STRETCH = 1.00048

corrections = Rules()
rules = Rules()


@corrections("HardSwish")
def correct_fused_hard_swish(y: Tensor) -> Tensor | None:
    """HardSwish(conv) -> HardSwish(conv * s) / s, where both factors then fold into weights.

    The fused op's error is small but always of one sign, and costs a deep network 4 dB.
    """
    conv = y.inputs[0]
    absorbed = all(r.op == "Pad" or (r.op in ("Conv2d", "Mul") and r.inputs[1].is_constant) for r in y.readers)
    if not (absorbed and conv.op == "Conv2d" and conv.has_one_reader and conv.inputs[1].is_constant):
        return None
    return y.with_inputs(conv * HARD_SWISH_STRETCH) * (1 / HARD_SWISH_STRETCH)


@rules("Conv2d")
def scale_filters_to_rounded_bias(conv: Tensor) -> Tensor | None:
    """Conv(x, w, b) -> Conv(x, w * fp16(b) / b, b), in the channels that have a large bias.

    Where the bias cancels against the sum, its rounding error would swamp the result. Now it only scales it.
    """
    x, w, bias = conv.inputs
    if not (has_weights(conv) and w.has_one_reader) or w.encoding or bias.encoding or w.size > MAX_WEIGHTS:
        return None
    exact = bias.value
    if not exact.any():
        return None

    def scaled() -> Array:
        filters = w.value
        norms = np.sqrt(np.einsum("hwio,hwio->o", filters, filters))
        with np.errstate(all="ignore"):
            factors = exact.astype(np.float16) / exact
        is_large = abs(exact) > np.maximum(DOMINANT * norms, FP16_SMALLEST_NORMAL)
        fits = (factors < 2) & (norms < FP16_MAX / 2)  # a bias that overflows gives an infinite factor
        return filters * np.where(is_large & fits, factors, 1)

    return conv.with_inputs(x, conv.graph.lazy_constant(w.shape, w.dtype, scaled), bias)
