"""The ops that read a 16-bit window of a float32 input as int32, or write one to a float32 output."""

from typing import Any

import numpy as np

from qnnconv.graph import Tensor
from qnnconv.graph.encoding import Encoding
from qnnconv.graph.errata import barrier
from qnnconv.graph.rewrite import Rules
from qnnconv.graph.types import INT32
from qnnconv.passes.legalize.ranks import MAX_RANK

_MIDDLE_CODE = 2**15  # a Mul of codes keeps only the product's high bits, so a factor needs a large code

rules = Rules()


@rules("InputWindow")
def read_window_by_quantizing(y: Tensor) -> Tensor:
    """InputWindow(x) -> Cast((Quantize(x) - start) / step, int32). A Cast gives the values of codes, not the codes."""
    start, step = y.params["start"], 2.0 ** -y.params["bits"]
    window = _encoding(step, -start)
    codes = _encoded(y.inputs[0], "Quantize", window, start=start, step=step)
    codes.params.clear()  # they only kept the windows of one input apart
    if y.rank > MAX_RANK:
        codes = _encoded(codes, "Reshape", window, shape=(y.size // y.shape[-1], y.shape[-1]))
    if start:  # Mul is wrong if a zero point lies outside the codes
        codes = _encoded(codes, "Sub", _encoding(step, 0), _constant(codes, start * step, window))
    counts = _encoded(codes, "Mul", _encoding(1, 0), _constant(codes, 1 / step, _encoding(1 / step / _MIDDLE_CODE, 0)))
    return barrier(counts.cast(INT32)).reshape(y.shape)


@rules("CastOut")
def write_window_by_dequantizing(output: Tensor) -> None:
    """CastOut(OutputWindow(n)) -> Dequantize(Cast(n, codes) * step)."""
    if (y := output.inputs[0]).op == "OutputWindow":
        step = y.params["step"]
        # A Cast to codes ignores their zero point.
        codes = _encoded(barrier(y.inputs[0] + _MIDDLE_CODE), "Cast", _encoding(1, 0), dtype=np.dtype(np.uint16))
        codes = _encoded(codes, "Sub", _encoding(1, _MIDDLE_CODE), _constant(codes, _MIDDLE_CODE, _encoding(1, 0)))
        factor = _constant(codes, step, _encoding(step / _MIDDLE_CODE, 0))
        output.op = "Dequantize"
        output.graph.rewire(output, [_encoded(codes, "Mul", _encoding(step, _MIDDLE_CODE), factor)])


def _encoding(step: float, zero_point: int) -> Encoding:
    return Encoding(np.asarray(step), np.asarray(zero_point), 16, False)


def _encoded(x: Tensor, op: str, encoding: Encoding, *others: Tensor, **params: Any) -> Tensor:
    y = x.apply(op, *others, **params)
    y.encoding, y.dtype = encoding, encoding.dtype
    return y


def _constant(like: Tensor, number: float, encoding: Encoding) -> Tensor:
    shape = (1,) * like.rank
    constant = like.graph.lazy_constant(shape, np.dtype(np.float32), lambda: np.full(shape, number))
    constant.encoding, constant.dtype = encoding, encoding.dtype
    return constant
