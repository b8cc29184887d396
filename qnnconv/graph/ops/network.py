"""Matrix products and convolutions. Images are channels-last; filters are [*window, inputs per group, outputs]."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from qnnconv.graph.ops.blocks import blocks
from qnnconv.graph.ops.definition import OPS, Kind, OpDef, broadcast_shape, require
from qnnconv.graph.ops.movement import Pads
from qnnconv.graph.types import Array, Shape

_ROWS_BLOCK = 2**19  # values that are laid out for one matrix product
_LEAST_ROWS = 256  # with fewer, a product spends its time reading the weights


def _matmul_shape(a: Shape, b: Shape, transpose_in1: bool = False) -> Shape:
    inner, columns = b[:-3:-1] if transpose_in1 else b[-2:]
    require(a[-1] == inner, f"shapes {list(a)} and {list(b)} cannot be multiplied")
    return (*broadcast_shape(a[:-2], b[:-2]), a[-2], columns)


def window_positions(image: Shape, window: Shape, stride: Shape, pad_amount: Pads, dilation: Shape) -> Shape:
    """How many places a window takes along each spatial axis of a channels-last image."""
    sizes = zip(image[1:-1], window, stride, pad_amount, dilation, strict=True)
    counts = tuple((size + sum(pads) - (taps - 1) * gap - 1) // step + 1 for size, taps, step, pads, gap in sizes)
    require(min(counts) > 0, f"the window {list(window)} is larger than the padded input {list(image[1:-1])}")
    return counts


def window_taps(
    x: Array, window: Shape, stride: Shape, pad_amount: Pads, dilation: Shape, fill: float = 0
) -> Iterator[tuple[Shape, Array]]:
    """Each place in the window, with the pixels that it meets."""
    counts = window_positions(x.shape, window, stride, pad_amount, dilation)
    padded = np.pad(x, ((0, 0), *pad_amount, (0, 0)), constant_values=fill) if np.any(pad_amount) else x
    for tap in itertools.product(*map(range, window)):
        spans = zip(tap, dilation, counts, stride)
        slices = [slice(at * gap, at * gap + (count - 1) * step + 1, step) for at, gap, count, step in spans]
        yield tap, padded[:, *slices]


def _conv_shape(x: Shape, w: Shape, bias: Shape, group: int, **window: Any) -> Shape:
    require(x[-1] == w[-2] * group, f"the input has {x[-1]} channels, but the weights take {w[-2] * group}")
    require(w[-1] % group == 0 and bias == w[-1:], f"{w[-1]} filters do not fit {group} groups and a bias of {bias}")
    return (x[0], *window_positions(x, w[:-2], **window), w[-1])


def _conv(x: Array, w: Array, bias: Array, group: int, stride: Shape, pad_amount: Pads, dilation: Shape) -> Array:
    """A block of pixels at a time: their windows are laid out as rows, which makes one matrix product."""
    window, depth = w.shape[:-2], w.shape[-2]
    counts = window_positions(x.shape, window, stride, pad_amount, dilation)
    y = np.empty((len(x), *counts, w.shape[-1]), np.result_type(x, w, bias))
    filters = w.reshape(-1, group, w.shape[-1] // group).swapaxes(0, 1)
    is_depthwise = depth == 1 and group > 1
    row = max(w.shape[-1], x.shape[-1] * (1 if is_depthwise else math.prod(window)))
    taps = list(range(2, 2 + len(window)))
    for block in blocks(y.shape[:-1], max(_ROWS_BLOCK // row, _LEAST_ROWS)):
        windows, part = _windows(x, block, window, stride, pad_amount, dilation), y[block]
        if is_depthwise:
            for copy in range(copies := w.shape[-1] // group):
                own = np.ascontiguousarray(w[..., 0, copy::copies])
                part[..., copy::copies] = np.einsum(windows, [..., *taps, 0], own, [*taps, 0], [..., 0])
        elif group == 1:
            np.matmul(windows.reshape(-1, filters.shape[1]), filters[0], out=part.reshape(-1, w.shape[-1]))
        else:
            by_group = np.moveaxis(windows.reshape(*windows.shape[:-1], group, depth), -2, 0)
            part[...] = (by_group.reshape(group, -1, filters.shape[1]) @ filters).swapaxes(0, 1).reshape(part.shape)
        part += bias
    return y


def _windows(x: Array, block: tuple[slice, ...], window: Shape, stride: Shape, pads: Pads, dilation: Shape) -> Array:
    """For a block of results, the pixels that each reads, as [*block, *window, channels]."""
    reach = [(taps - 1) * gap + 1 for taps, gap in zip(window, dilation)]
    spans = [
        (part.start * step - before, (part.stop - 1) * step + size - before)
        for part, step, size, (before, _) in zip(block[1:], stride, reach, pads)
    ]
    pixels = x[block[0], *(slice(max(start, 0), max(stop, 0)) for start, stop in spans)]
    shape = (len(pixels), *(stop - start for start, stop in spans), x.shape[-1])
    if pixels.shape != shape or (max(window) > 1 and pixels.strides[-1] != x.itemsize):
        inside = [slice(max(-start, 0), max(-start, 0) + size) for (start, _), size in zip(spans, pixels.shape[1:])]
        padded = np.zeros(shape, x.dtype)
        padded[:, *inside] = pixels
        pixels = padded
    views = sliding_window_view(pixels, reach, tuple(range(1, x.ndim - 1)))
    return np.moveaxis(views, x.ndim - 1, -1)[:, *(slice(None, None, step) for step in (*stride, *dilation))]


def _transpose_conv_shape(x: Shape, w: Shape, bias: Shape, stride: Shape, pad_amount: Pads) -> Shape:
    require(x[-1] == w[-2], f"the input has {x[-1]} channels, but the weights take {w[-2]}")
    sizes = zip(x[1:-1], w[:-2], stride, pad_amount, strict=True)
    return (x[0], *((size - 1) * step + taps - sum(pads) for size, taps, step, pads in sizes), w[-1])


def _transpose_conv(x: Array, w: Array, bias: Array, stride: Shape, pad_amount: Pads) -> Array:
    none = ((0, 0),) * len(stride)
    y = np.zeros(_transpose_conv_shape(x.shape, w.shape, bias.shape, stride, none), x.dtype)
    for tap, pixels in window_taps(y, w.shape[:-2], stride, none, (1,) * len(stride)):
        for block in blocks(x.shape[:-1], max(_ROWS_BLOCK // max(w.shape[-2:]), _LEAST_ROWS)):
            pixels[block] += np.tensordot(x[block], w[tap], 1)
    y += bias
    return y[:, *(slice(before, size - after) for size, (before, after) in zip(y.shape[1:], pad_amount))]


OPS["MatMul"] = OpDef(
    "MatMul", Kind.OTHER, _matmul_shape, lambda a, b, transpose_in1=False: a @ (b.mT if transpose_in1 else b)
)
OPS["Conv2d"] = OpDef("Conv2d", Kind.OTHER, _conv_shape, _conv)
OPS["Conv3d"] = OpDef("Conv3d", Kind.OTHER, _conv_shape, _conv)
OPS["TransposeConv2d"] = OpDef("TransposeConv2d", Kind.OTHER, _transpose_conv_shape, _transpose_conv)
