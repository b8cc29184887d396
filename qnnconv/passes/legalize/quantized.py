"""Quantized ops that are written out in ordinary ones, which then need lowering themselves."""

import itertools

from qnnconv.graph import Tensor
from qnnconv.graph import functions as fn
from qnnconv.graph.rewrite import Rules
from qnnconv.graph.types import INT32
from qnnconv.passes.quantize.integer_forms import whole_bytes

rules = Rules()


@rules("FakeQuantize")
def hold_narrow_codes_in_bytes(snap: Tensor) -> Tensor | None:
    encoding = snap.params["encoding"]
    if encoding.bits in (8, 16):
        return None
    return snap.with_inputs(fn.clip(snap.inputs[0], *encoding.limits), encoding=whole_bytes(encoding))


@rules("DynamicQuantizeLinear")
def quantize_by_span(codes: Tensor) -> Tensor:
    """Divides by the span, since the scale itself may be too small for fp16."""
    x, _, zero_point, span = codes.inputs
    return fn.clip((x / span * 255).apply("Round").cast(INT32) + zero_point, 0, 255).cast(codes.dtype)


@rules("Conv2d", "Conv3d")
def convolve_integers(conv: Tensor) -> Tensor | None:
    """The HTP's convolutions never give their 32-bit sums, so these take a matrix product for each tap."""
    if conv.is_float:
        return None
    (x, w, y), params = conv.inputs, conv.params
    padded, group = fn.pad(x, [(0, 0), *params["pad_amount"], (0, 0)]), params["group"]
    for tap in itertools.product(*map(range, w.shape[:-2])):
        axes = zip(tap, params["dilation"], conv.shape[1:-1], params["stride"])
        spans = [range(at * gap, at * gap + count * step, step) for at, gap, count, step in axes]
        pixels = fn.sliced(padded, [range(x.shape[0]), *spans, range(x.shape[-1])]).reshape((-1, group, w.shape[-2]))
        filters = fn.sliced(w, [*(range(at, at + 1) for at in tap), *map(range, w.shape[-2:])])
        filters = filters.reshape((w.shape[-2], group, -1)).transpose((1, 0, 2))
        y = y + pixels.transpose((1, 0, 2)).apply("MatMul", filters).transpose((1, 0, 2)).reshape(conv.shape)
    return y
