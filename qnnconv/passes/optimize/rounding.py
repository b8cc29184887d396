"""Making up for what constants lose when they are rounded to fp16."""

import numpy as np

from qnnconv.graph import Array, Tensor
from qnnconv.graph.rewrite import Rules

MAX_WEIGHTS = 2**18  # in wider layers a bias is a small part of each sum
DOMINANT = 0.5  # a bias's size beside the norm of its filter
SMALLEST_NORMAL = 2.0**-14
# The fused HardSwish is x * (0.166626 * x + 0.50014). Stretching x by this much brings the first factor to a sixth.
HARD_SWISH_STRETCH = 1.00048

corrections = Rules()
rules = Rules()


@corrections("HardSwish")
def correct_fused_hard_swish(y: Tensor) -> Tensor | None:
    """Its error is small but always of one sign, and costs a deep network 4 dB. Both factors fold into weights."""
    conv = y.inputs[0]
    absorbed = all(r.op == "Pad" or (r.op in ("Conv2d", "Mul") and r.inputs[1].is_constant) for r in y.readers)
    if not (absorbed and conv.op == "Conv2d" and conv.has_one_reader and conv.inputs[1].is_constant):
        return None
    return y.with_inputs(conv * HARD_SWISH_STRETCH) * (1 / HARD_SWISH_STRETCH)


@rules("Conv2d")
def scale_filters_to_rounded_bias(conv: Tensor) -> Tensor | None:
    """Where a large bias cancels against the sum, its rounding error is large beside the result.

    With the filter scaled by the same tiny factor, the error is only that share of the result.
    """
    x, w, bias = conv.inputs
    if (
        not (w.is_constant and bias.is_constant and w.has_one_reader)
        or w.encoding
        or bias.encoding
        or w.size > MAX_WEIGHTS
    ):
        return None
    exact = bias.value
    if not exact.any():
        return None

    def scaled() -> Array:
        filters = w.value
        norms = np.sqrt(np.einsum("hwio,hwio->o", filters, filters))
        with np.errstate(all="ignore"):
            factors = exact.astype(np.float16) / exact
        return filters * np.where(
            (abs(exact) > np.maximum(DOMINANT * norms, SMALLEST_NORMAL)) & (factors < 2), factors, 1
        )

    return conv.with_inputs(x, conv.graph.lazy_constant(w.shape, w.dtype, scaled), bias)
