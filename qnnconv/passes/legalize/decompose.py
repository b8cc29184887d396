"""Ops that the HTP lacks, written out in those that it has."""

import functools
import math
import operator

from qnnconv.graph import Tensor
from qnnconv.graph import functions as fn
from qnnconv.graph.rewrite import Rules
from qnnconv.graph.types import FLOAT16, FP16_MAX, INT32
from qnnconv.passes.quantize.integer_forms import whole_bytes

rules = Rules()


@rules("Rem")
def write_out_remainder(remainder: Tensor) -> Tensor:
    """Rem(a, b) -> a - trunc(a / b) * b."""
    a, b = remainder.inputs
    if not remainder.is_float:
        return a - a / b * b
    size, period = a.apply("Abs"), b.apply("Abs")
    rest = size - (size / period).apply("Floor") * period
    # The HTP's quotient may be a little off, and so on the wrong side of a whole number.
    rest = fn.where(rest < 0, rest + period, fn.where(rest >= period, rest - period, rest))
    return rest * a.apply("Sign")


@rules("Erf")
def write_out_erf(erf: Tensor) -> Tensor:
    """Erf(x) -> Tanh(an odd polynomial in x). It is within 4e-5."""
    x = fn.clip(erf.inputs[0], -4, 4)
    square = x * x
    return (x * (2 / math.sqrt(math.pi) + square * (0.104081 - 0.0017865 * square))).apply("Tanh")


@rules("FineGelu")
def write_out_fine_gelu(y: Tensor) -> Tensor:
    """FineGelu(x) -> Relu(x) - |x| Exp(a cubic in |x|). Below zero it is 3 to 18 times closer than the HTP's Gelu."""
    x = y.inputs[0]
    size = fn.clip(x.apply("Abs"), 0, 6)
    return x.apply("Relu") - size * (((size * -0.016601 - 0.34834) * size - 0.77979) * size - 0.69651).apply("Exp")


@rules("FineSigmoid")
def write_out_fine_sigmoid(y: Tensor) -> Tensor:
    """FineSigmoid(x) -> Exp(Min(x, 0)) / (1 + Exp(-|x|)). The HTP's Sigmoid comes in steps of 1/2048."""
    x = y.inputs[0]
    small = (-x.apply("Abs")).apply("Exp")
    return fn.where(x < 0, small, 1) / (small + 1)


@rules("Expm1")
def write_out_expm1(y: Tensor) -> Tensor:
    """Expm1(x) -> Exp(x) - 1, or its Taylor series near zero."""
    x = y.inputs[0]
    near = fn.clip(x, -1, 1)
    return fn.where(x.apply("Abs") < 0.25, near * (1 + near * (0.5 + near * (1 / 6))), x.apply("Exp") - 1)


@rules("Log1p")
def write_out_log1p(y: Tensor) -> Tensor:
    """Log1p(x) -> Log(x + 1), or the series of 2 atanh(x / (2 + x)) near zero, where fp16 would lose x in 1 + x."""
    x = y.inputs[0]
    near = fn.clip(x, -0.5, 0.5)
    ratio = near / (near + 2)
    square = ratio * ratio
    return fn.where(x.apply("Abs") < 0.5, ratio * (2 + square * (2 / 3 + square * 0.4)), (x + 1).apply("Log"))


@rules("Equal")
def look_beyond_fp16_for_infinity(y: Tensor) -> Tensor | None:
    """x == inf -> x > 65504. A float32 infinity becomes the HTP's largest number, which is not fp16's infinity."""
    x, other = y.inputs
    if x.dtype == FLOAT16 or other.scalar not in (math.inf, -math.inf):
        return None
    return fn.broadcast_to(x > FP16_MAX if other.scalar == math.inf else x < -FP16_MAX, y.shape)


@rules("Conv3d")
def convolve_plane_by_plane(conv: Tensor) -> Tensor | None:
    """Conv3d(x, dilation) -> the sum of a Conv2d for each tap along the depth, with the planes as its batch."""
    (step, *stride), (gap, *dilation), (margins, *pads) = (conv.params[k] for k in ("stride", "dilation", "pad_amount"))
    if max(gap, *dilation) == 1:
        return None
    x, w, bias = conv.inputs
    x = fn.pad_axis(x, 1, *margins)

    def tap(at: int) -> Tensor:
        planes = fn.slice_axis(x, 1, at * gap, at * gap + (conv.shape[1] - 1) * step + 1, step)
        images, filters = planes.reshape((-1, *x.shape[2:])), fn.slice_axis(w, 0, at, at + 1).reshape(w.shape[1:])
        offset = None if at else bias
        return fn.conv(images, filters, offset, stride=stride, pads=pads, dilation=dilation, group=conv.params["group"])

    return functools.reduce(operator.add, map(tap, range(w.shape[0]))).reshape(conv.shape)


@rules("FakeQuantize")
def hold_narrow_codes_in_bytes(y: Tensor) -> Tensor | None:
    """FakeQuantize(x, 4 bits) -> FakeQuantize(Clip(x), 8 bits). The HTP's activations have 8 or 16 bits."""
    encoding = y.params["encoding"]
    if encoding.bits in (8, 16):
        return None
    return y.with_inputs(fn.clip(y.inputs[0], *encoding.limits), encoding=whole_bytes(encoding))


@rules("DynamicQuantizeLinear")
def quantize_by_span(codes: Tensor) -> Tensor:
    """DynamicQuantizeLinear(x) -> Round(x / span * 255) + zero point. The scale itself may be too small for fp16."""
    x, _, zero_point, span = codes.inputs
    return fn.clip((x / span * 255).apply("Round").cast(INT32) + zero_point, 0, 255).cast(codes.dtype)
