"""Making up for what constants lose when they are rounded to fp16."""

import numpy as np

from qnnconv.graph import Array, Tensor
from qnnconv.graph.rewrite import Rules

MOST_WEIGHTS = 2**18  # in wider layers a bias is a small part of each sum
DOMINANT = 0.5  # a bias's size beside the norm of its filter
SMALLEST_NORMAL = 2.0**-14

rules = Rules()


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
        or w.size > MOST_WEIGHTS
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
