"""What reproducers are written with."""

from typing import Any, NamedTuple

import numpy as np
from ml_dtypes import iinfo
from support import as_arrays, make_model, normal


class Reproducer(NamedTuple):
    model: Any
    inputs: dict
    options: dict  # for `qnnconv.convert`
    atol: float | None  # for quantized outputs; None holds floats to the suite's usual bar
    slow: bool  # the fault costs cycles, and leaves the values right


def case(nodes, x, atol=None, slow=False, options=(), opset=21, **constants):
    """`x` is the input of that name, or several by name. The output is `y`."""
    inputs = as_arrays(x if isinstance(x, dict) else {"x": x})
    model = make_model(nodes, inputs, "y", opset, **constants)
    return Reproducer(model, inputs, {"soc": "SA8255", "cache": False, **dict(options)}, atol, slow)


def conv(image, filters, attributes):
    return case(f"y = Conv<{attributes}>(x, w, b)", normal(*image), w=normal(*filters, scale=0.2), b=normal(filters[0]))


def integers(*shape, low=-1000, high=1000, dtype=np.int32):
    return np.random.default_rng(shape).integers(low, high, shape).astype(dtype)


def codes(dtype, *shape):
    return integers(*shape, low=iinfo(dtype).min, high=iinfo(dtype).max + 1, dtype=dtype)


def qdq(result, source, grid):
    """A QDQ pair with the scale `s<grid>` and the zero point `z<grid>` of GRIDS."""
    encoding = f"s{grid}, z{grid}"
    return f" {result}_q = QuantizeLinear({source}, {encoding}) {result} = DequantizeLinear({result}_q, {encoding}) "


BYTE_STEP, WORD_STEP = 1 / 16, 1 / 4096
GRIDS = {"s8": BYTE_STEP, "z8": np.uint8(128), "s16": WORD_STEP, "z16": np.uint16(30000)}


def quantized(nodes, x, bits, atol=None, **rest):
    """`nodes` compute `r` from `a`, which is `x` quantized. `y` is `r` quantized, and may be a few steps off."""
    step = BYTE_STEP if bits == 8 else WORD_STEP
    x = {
        name: np.rint(each / step) * np.float32(step) for name, each in (x if isinstance(x, dict) else {"x": x}).items()
    }
    atol = atol or (1.5 if bits == 8 else 10) * step
    return case(qdq("a", "x", bits) + nodes + qdq("y", "r", bits), x, atol, **GRIDS, **rest)
