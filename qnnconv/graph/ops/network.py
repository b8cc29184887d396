"""Matrix products and convolutions. Images are channels-last; filters are [*window, inputs per group, outputs]."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from qnnconv.graph.ops.definition import OPS, Kind, OpDef, broadcast_shape, require
from qnnconv.graph.ops.movement import Pads
from qnnconv.graph.types import Array, Shape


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


def _mix_channels(pixels: Array, w: Array, group: int) -> Array:
    if group == 1:
        return (pixels.reshape(-1, w.shape[0]) @ w).reshape(*pixels.shape[:-1], -1)
    if w.shape == (1, group):
        return pixels * w[0]
    groups = pixels.reshape(-1, group, w.shape[0]).swapaxes(0, 1) @ w.reshape(w.shape[0], group, -1).swapaxes(0, 1)
    return groups.swapaxes(0, 1).reshape(*pixels.shape[:-1], -1)


def _conv(x: Array, w: Array, bias: Array, group: int, **window: Any) -> Array:
    return sum((_mix_channels(pixels, w[tap], group) for tap, pixels in window_taps(x, w.shape[:-2], **window)), bias)


def _transpose_conv_shape(x: Shape, w: Shape, bias: Shape, stride: Shape, pad_amount: Pads) -> Shape:
    require(x[-1] == w[-2], f"the input has {x[-1]} channels, but the weights take {w[-2]}")
    sizes = zip(x[1:-1], w[:-2], stride, pad_amount, strict=True)
    return (x[0], *((size - 1) * step + taps - sum(pads) for size, taps, step, pads in sizes), w[-1])


def _transpose_conv(x: Array, w: Array, bias: Array, stride: Shape, pad_amount: Pads) -> Array:
    none = ((0, 0),) * len(stride)
    y = np.zeros(_transpose_conv_shape(x.shape, w.shape, bias.shape, stride, none), x.dtype)
    for tap, pixels in window_taps(y, w.shape[:-2], stride, none, (1,) * len(stride)):
        pixels += _mix_channels(x, w[tap], 1)
    return y[:, *(slice(before, size - after) for size, (before, after) in zip(y.shape[1:], pad_amount))] + bias


OPS["MatMul"] = OpDef(
    "MatMul", Kind.OTHER, _matmul_shape, lambda a, b, transpose_in1=False: a @ (b.mT if transpose_in1 else b)
)
OPS["Conv2d"] = OpDef("Conv2d", Kind.OTHER, _conv_shape, _conv)
OPS["Conv3d"] = OpDef("Conv3d", Kind.OTHER, _conv_shape, _conv)
OPS["TransposeConv2d"] = OpDef("TransposeConv2d", Kind.OTHER, _transpose_conv_shape, _transpose_conv)
