"""Pooling, resizing and normalising of channels-last images."""

import functools
import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from qnnconv.graph.ops.definition import OPS, Kind, OpDef, same_shape
from qnnconv.graph.ops.movement import Pads
from qnnconv.graph.ops.network import window_positions, window_taps
from qnnconv.graph.types import Array, Shape

GRID_PADDINGS = ("zeros", "border", "reflection")  # in the order of GridSample's parameter values


def _pool_shape(x: Shape, filter_size: Shape, stride: Shape, pad_amount: Pads, **_params: Any) -> Shape:
    return (x[0], *window_positions(x, filter_size, stride, pad_amount, (1, 1)), x[-1])


def _max_pool(x: Array, filter_size: Shape, stride: Shape, pad_amount: Pads) -> Array:
    taps = window_taps(x, filter_size, stride, pad_amount, (1, 1), fill=-np.inf)
    return functools.reduce(np.maximum, (pixels for _, pixels in taps))


def _average_pool(x: Array, filter_size: Shape, stride: Shape, pad_amount: Pads) -> Any:
    return sum(pixels for _, pixels in window_taps(x, filter_size, stride, pad_amount, (1, 1))) / math.prod(filter_size)


def nearest_sources(size: int, count: int) -> Array:
    """Which pixel along an axis each of Upsample's `count` outputs copies."""
    return np.arange(count) * size // count


def _nearest(x: Array, shape: Shape) -> Array:
    return x.take(nearest_sources(x.shape[1], shape[1]), 1).take(nearest_sources(x.shape[2], shape[2]), 2)


def bilinear_sources(size: int, count: int, align_corners: bool, half_pixel_centers: bool) -> Array:
    """Where along an axis each of ResizeBilinear's `count` outputs reads."""
    step = (size - 1) / max(count - 1, 1) if align_corners else size / count
    shift = 0.5 * half_pixel_centers
    return np.clip((np.arange(count) + shift) * step - shift, 0, size - 1)


def _bilinear(x: Array, shape: Shape, **mode: bool) -> Array:
    for axis in (1, 2):
        at = bilinear_sources(x.shape[axis], shape[axis], **mode)
        low, high = (x.take(whole(at).astype(int), axis) for whole in (np.floor, np.ceil))
        high -= low
        high *= (at % 1).astype(x.dtype).reshape(-1, *(1,) * (3 - axis))
        x = np.add(low, high, out=high)
    return x


def _grid_sample(x: Array, grid: Array, padding_mode: int, align_corners: bool) -> Any:
    def taps(along: Array, size: int) -> Iterator[tuple[Array, Array]]:
        if GRID_PADDINGS[padding_mode] == "reflection":
            along = 1 - abs((along + 1) % 4 - 2)
        at = (along * (size - align_corners) + (size - 1)) / 2
        for place in (np.floor(at), np.floor(at) + 1):
            inside = np.nan_to_num(place).clip(0, size - 1)
            counts = (place == inside) | (GRID_PADDINGS[padding_mode] != "zeros")
            yield inside.astype(int), counts * (1 - abs(at - place))

    images = np.arange(len(x))[:, None, None]
    corners = itertools.product(taps(grid[..., 1], x.shape[1]), taps(grid[..., 0], x.shape[2]))
    return sum(x[images, row, column] * (down * across)[..., None] for (row, down), (column, across) in corners)


def _pixel_shuffle(x: Array, block_size: Shape) -> Array:
    by_pixel = x.reshape(*x.shape[:3], -1, block_size[0] * block_size[1]).mT
    return OPS["DepthToSpace"].evaluate(by_pixel.reshape(x.shape), block_size)


def _group_norm(x: Array, gain: Array, bias: Array, epsilon: float, group: int) -> Array:
    groups = x.reshape(x.shape[0], -1, group, x.shape[-1] // group)
    count = groups.shape[1] * groups.shape[3]
    mean = groups.mean((1, 3), np.float64, keepdims=True).astype(x.dtype)
    centred = groups - mean
    variance = np.einsum("npgc,npgc->ng", centred, centred, dtype=np.float64)[:, None, :, None] / count
    centred /= np.sqrt(variance.astype(x.dtype) + epsilon)
    y = centred.reshape(x.shape)
    y *= gain
    y += bias
    return y


OPS["PoolMax2d"] = OpDef("PoolMax2d", Kind.OTHER, _pool_shape, _max_pool)
OPS["PoolAvg2d"] = OpDef("PoolAvg2d", Kind.OTHER, _pool_shape, _average_pool, qnn_params={"count_pad_for_edges": True})
OPS["Upsample"] = OpDef("ResizeNearestNeighbor", Kind.MOVEMENT, lambda x, shape: shape, _nearest)
OPS["ResizeBilinear"] = OpDef("ResizeBilinear", Kind.OTHER, lambda x, shape, **_mode: shape, _bilinear)
# DepthToSpace for channels taken as [channels, *block].
OPS["PixelShuffle"] = OPS["DepthToSpace"]._replace(evaluate=_pixel_shuffle, qnn_params={"mode": 1})
OPS["GroupNorm"] = OpDef("GroupNorm", Kind.OTHER, same_shape, _group_norm)
OPS["GridSample"] = OpDef("GridSample", Kind.OTHER, lambda x, grid, **_modes: (*grid[:3], x[3]), _grid_sample)
