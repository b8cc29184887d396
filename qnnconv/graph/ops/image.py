"""Pooling and resizing of channels-last images."""

import functools
from typing import Any

import numpy as np

from qnnconv.graph.ops.definition import OPS, Kind, OpDef
from qnnconv.graph.ops.movement import Pads
from qnnconv.graph.ops.network import window_positions, window_taps
from qnnconv.graph.types import Array, Shape


def _pool_shape(x: Shape, filter_size: Shape, stride: Shape, pad_amount: Pads, **_params: Any) -> Shape:
    return (x[0], *window_positions(x, filter_size, stride, pad_amount, (1, 1)), x[-1])


def _max_pool(x: Array, filter_size: Shape, stride: Shape, pad_amount: Pads) -> Array:
    taps = window_taps(x, filter_size, stride, pad_amount, (1, 1), fill=-np.inf)
    return functools.reduce(np.maximum, (pixels for _, pixels in taps))


def _average_pool(x: Array, filter_size: Shape, stride: Shape, pad_amount: Pads, count_pad_for_edges: bool) -> Array:
    def total(image: Array, fill: float) -> Any:
        return sum(pixels for _, pixels in window_taps(image, filter_size, stride, pad_amount, (1, 1), fill))

    return total(x, 0) / total(np.ones_like(x[:1, ..., :1]), count_pad_for_edges)


OPS["PoolMax2d"] = OpDef("PoolMax2d", Kind.OTHER, _pool_shape, _max_pool)
OPS["PoolAvg2d"] = OpDef("PoolAvg2d", Kind.OTHER, _pool_shape, _average_pool)
# Repeats each pixel a whole number of times.
OPS["Upsample"] = OpDef(
    "ResizeNearestNeighbor",
    Kind.MOVEMENT,
    lambda x, shape: shape,
    lambda x, shape: x.repeat(shape[1] // x.shape[1], 1).repeat(shape[2] // x.shape[2], 2),
)
