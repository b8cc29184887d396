"""Ops that rearrange values in a way that is fixed when converting."""

import math
from typing import Any

import numpy as np

from qnnconv.graph.ops.definition import OPS, Kind, OpDef, require, resized
from qnnconv.graph.types import Array, Shape

Ranges = tuple[tuple[int, int, int], ...]  # start, stop and step of each axis, as `range` takes them
Pads = tuple[tuple[int, int], ...]  # before and after each axis


def _reshape_shape(x: Shape, shape: Shape) -> Shape:
    require(math.prod(x) == math.prod(shape), f"shape {list(x)} cannot be reshaped to {list(shape)}")
    return shape


def _transpose_shape(x: Shape, perm: Shape) -> Shape:
    require(sorted(perm) == list(range(len(x))), f"{list(perm)} is no order of the axes of {list(x)}")
    return tuple(x[axis] for axis in perm)


def _slice(x: Array, ranges: Ranges) -> Array:
    return x[tuple(slice(start, stop if stop >= 0 else None, step) for start, stop, step in ranges)]


def _concat_shape(*parts: Shape, axis: int) -> Shape:
    require(len({resized(part, axis, 0) for part in parts}) == 1, f"shapes {parts} differ beside axis {axis}")
    return resized(parts[0], axis, sum(part[axis] for part in parts))


def _pad_shape(x: Shape, pad_amount: Pads, **_params: Any) -> Shape:
    return tuple(size + sum(pads) for size, pads in zip(x, pad_amount, strict=True))


def _space_to_depth(x: Array, block_size: Shape) -> Array:
    (batch, height, width, channels), (down, across) = x.shape, block_size
    blocks = x.reshape(batch, height // down, down, width // across, across, channels)
    return blocks.swapaxes(2, 3).reshape(batch, height // down, width // across, -1)


def _depth_to_space(x: Array, block_size: Shape) -> Array:
    (batch, height, width, _), (down, across) = x.shape, block_size
    blocks = x.reshape(batch, height, width, down, across, -1)
    return blocks.swapaxes(2, 3).reshape(batch, height * down, width * across, -1)


OPS["Reshape"] = OpDef("Reshape", Kind.MOVEMENT, _reshape_shape, lambda x, shape: x.reshape(shape))
OPS["Transpose"] = OpDef("Transpose", Kind.MOVEMENT, _transpose_shape, lambda x, perm: x.transpose(perm))
OPS["Slice"] = OpDef("StridedSlice", Kind.MOVEMENT, lambda x, ranges: [len(range(*r)) for r in ranges], _slice)
OPS["Concat"] = OpDef("Concat", Kind.MOVEMENT, _concat_shape, lambda *parts, axis: np.concatenate(parts, axis))
OPS["Tile"] = OpDef(
    "Tile",
    Kind.MOVEMENT,
    lambda x, multiples: [size * count for size, count in zip(x, multiples, strict=True)],
    lambda x, multiples: np.tile(x, multiples),
)
OPS["Pad"] = OpDef(
    "Pad",
    Kind.MOVEMENT,
    _pad_shape,
    lambda x, pad_amount, pad_constant_value: np.pad(x, pad_amount, constant_values=pad_constant_value),
    qnn_params={"scheme": 0},
)
OPS["SpaceToDepth"] = OpDef(
    "SpaceToDepth",
    Kind.MOVEMENT,
    lambda x, block_size: (x[0], x[1] // block_size[0], x[2] // block_size[1], x[3] * math.prod(block_size)),
    _space_to_depth,
)
OPS["DepthToSpace"] = OpDef(
    "DepthToSpace",
    Kind.MOVEMENT,
    lambda x, block_size: (x[0], x[1] * block_size[0], x[2] * block_size[1], x[3] // math.prod(block_size)),
    _depth_to_space,
)
