"""Convolutions that the HTP rejects or miscomputes, in forms that it gets right."""

import functools
import operator

from qnnconv.graph import Tensor
from qnnconv.graph import functions as fn
from qnnconv.graph.rewrite import Rules
from qnnconv.graph.types import FP16_MAX

rules = Rules()


@rules("Conv2d", "Conv3d")
def pad_wide_margins_first(conv: Tensor) -> Tensor | None:
    """Where the first windows along an axis lie wholly in the padding, the HTP gives noise or crashes.

    Its compiler takes a Pad into the convolution, so an op that changes nothing has to stand between them.
    """
    x, w, bias = conv.inputs
    pads = conv.params["pad_amount"]
    earlier = x.params["pad_amount"][1:] if x.op == "Pad" else [(0, 0)] * len(pads)
    axes = zip(w.shape, conv.params["dilation"], pads, earlier)
    if not any(0 < (taps - 1) * gap < own[0] + other[0] for taps, gap, own, other in axes):
        return None
    padded = fn.pad(x, [(0, 0), *pads, (0, 0)]).apply("Max", -FP16_MAX)
    return conv.with_inputs(padded, w, bias, pad_amount=((0, 0),) * len(pads))


@rules("Conv2d")
def stride_after_dilating(conv: Tensor) -> Tensor | None:
    """A depthwise convolution may have a stride or a dilation, but not both."""
    x, stride = conv.inputs[0], conv.params["stride"]
    if not 1 < conv.params["group"] == x.shape[-1] or max(stride) == 1 or max(conv.params["dilation"]) == 1:
        return None
    dense = conv.with_inputs(*conv.inputs, stride=(1, 1))
    return fn.sliced(dense, [range(0, size, step) for size, step in zip(dense.shape, (1, *stride, 1))])


@rules("Conv3d")
def convolve_plane_by_plane(conv: Tensor) -> Tensor | None:
    """Conv3d has no dilation. Each tap along the depth is a 2-D convolution, with the planes as its batch."""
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
