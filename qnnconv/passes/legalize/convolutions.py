"""Convolutions and pools that the HTP rejects or miscomputes, in forms that it gets right."""

import functools
import operator

from qnnconv.graph import Shape, Tensor
from qnnconv.graph import functions as fn
from qnnconv.graph.convolutions import dilated
from qnnconv.graph.rewrite import Rules
from qnnconv.passes.legalize import barriers

rules = Rules(barriers.rules)


@rules("Conv2d")
def drop_rows_of_padding(conv: Tensor) -> Tensor | None:
    """Over an image of one row, a taller window is miscomputed. Only one of its rows meets the image."""
    (x, w, bias), ((above, _), sides) = conv.inputs, conv.params["pad_amount"]
    tap, between_taps = divmod(above, conv.params["dilation"][0])
    if not x.shape[1] == conv.shape[1] == 1 < w.shape[0] or between_taps or tap >= w.shape[0]:
        return None
    return conv.with_inputs(x, fn.slice_axis(w, 0, tap, tap + 1), bias, pad_amount=((0, 0), sides))


@rules("Conv2d")
def add_a_tap_of_zeros(conv: Tensor) -> Tensor | None:
    """The HTP miscomputes 9×9 in steps of 2, and depthwise 3×3 in steps of 4."""
    x, w, bias = conv.inputs
    geometry = (*w.shape[:2], *conv.params["stride"], *conv.params["dilation"])
    if geometry != (9, 9, 2, 2, 1, 1) and not (_is_depthwise(conv) and geometry == (3, 3, 4, 4, 1, 1)):
        return None
    pads = tuple((before, after + 1) for before, after in conv.params["pad_amount"])
    return conv.with_inputs(x, fn.pad(w, [(0, 1), (0, 1), (0, 0), (0, 0)]), bias, pad_amount=pads)


@rules("Conv2d")
def mend_depthwise(conv: Tensor) -> Tensor | None:
    if not _is_depthwise(conv):
        return None
    (x, w, bias), stride, dilation = conv.inputs, conv.params["stride"], conv.params["dilation"]
    if any(gap == 2 and taps >= 9 for taps, gap in zip(w.shape, dilation)):  # miscomputed
        return conv.with_inputs(x, dilated(w, dilation), bias, dilation=(1, 1))
    miscomputed = w.shape[:2] == (1, 1) or (x.shape[0] > 1 and 2 in stride and min(w.shape[:2]) > 8)
    if max(stride) > 1 and (miscomputed or max(dilation) > 1):  # the latter is rejected
        return _strided(conv.with_inputs(x, w, bias, stride=(1, 1)), stride)
    return None


def _is_depthwise(conv: Tensor) -> bool:
    return bool(conv.params["group"] == conv.inputs[0].shape[-1])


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


@rules("PoolMax2d")
def pool_densely_first(pool: Tensor) -> Tensor | None:
    """In steps of 2 the HTP miscomputes a window of over 5 taps, or one of even taps after odd padding."""
    axes = zip(pool.params["filter_size"], pool.params["stride"], pool.params["pad_amount"])
    if not any(step == 2 and (taps > 5 or (taps % 2, before % 2) == (0, 1)) for taps, step, (before, _) in axes):
        return None
    return _strided(pool.with_inputs(*pool.inputs, stride=(1, 1)), pool.params["stride"])


def _strided(dense: Tensor, stride: Shape) -> Tensor:
    return fn.sliced(dense, [range(0, size, step) for size, step in zip(dense.shape, (1, *stride, 1))])
