"""Faster ways to a channels-first result, and to any other order of axes.

An image of a few channels fills little of each tile, so one that is about to be enlarged is transposed while it is
still small.
"""

import itertools
import math
from collections.abc import Sequence

import numpy as np

from qnnconv.graph import Shape, Tensor
from qnnconv.graph import functions as fn
from qnnconv.graph.ops import OPS
from qnnconv.graph.rewrite import Rules
from qnnconv.passes.canonicalize.movement import FAST_AT_RANK_5, fewest_axes, joined_axes
from qnnconv.passes.optimize.blocks import reordered
from qnnconv.passes.optimize.tiles import tiles

MAX_PLANES, MAX_BLOCK, MIN_PLANE_WIDTH = 4, 4, 128  # of an image that is spread by Transposes
MIN_GROWTH, MAX_RESIZED_SIDE = 4, 256  # of each side of an image that is resized by products
MIN_RESIZED_TILES, MIN_THIN_RESIZED_TILES = 2**8, 2**14  # the HTP resizes a few channels fast, until they spill
MIN_VALUES = 2**12  # fewer are quick in any order
_CHANNELS_FIRST = (0, 3, 1, 2)

rules = Rules()
finishing = Rules()


@rules("Transpose")
def spread_into_planes(y: Tensor) -> Tensor | None:
    """Transpose(DepthToSpace(x)) -> Transposes of `x`, each of which keeps long rows."""
    (image,) = y.inputs
    if image.op != "DepthToSpace" or not image.has_one_reader or y.params["perm"] != _CHANNELS_FIRST or y.shape[0] > 1:
        return None
    (x,), block, planes = image.inputs, image.params["block_size"], image.shape[3]
    _, height, width, depth = x.shape
    if not (1 < planes <= MAX_PLANES and width >= MIN_PLANE_WIDTH and 1 < min(block) <= max(block) <= MAX_BLOCK):
        return None
    if (by_plane := reordered(x, np.arange(depth).reshape(-1, planes).T.ravel().tolist())) is None:
        return None
    rows = by_plane.transpose((0, 1, 3, 2)).reshape((height, -1, block[1], width)).transpose((0, 1, 3, 2))
    return rows.reshape((height, planes, block[0], -1)).transpose((1, 0, 2, 3)).reshape(y.shape)


@rules("ResizeBilinear")
def resize_planes_by_products(y: Tensor) -> Tensor | None:
    """ResizeBilinear(x) -> each plane of `x` times two matrices, for a result that is wanted as planes.

    That is how a segmentation's scores reach the size of its image.
    """
    (x,), planes = y.inputs, y.shape[3]
    sides = list(zip(x.shape[1:3], y.shape[1:3]))
    if not all(1 < before <= MAX_RESIZED_SIDE and after >= MIN_GROWTH * before for before, after in sides):
        return None
    is_wanted = all(r.op == "Reshape" if planes == 1 else r.params.get("perm") == _CHANNELS_FIRST for r in y.readers)
    is_slow = tiles(y.shape) >= (MIN_RESIZED_TILES if planes > MAX_PLANES else MIN_THIN_RESIZED_TILES)
    if not (is_wanted and is_slow and y.is_float and y.shape[0] == 1):
        return None
    image = x.transpose(_CHANNELS_FIRST)
    for before, after in sides:
        params = y.params | {"shape": (1, after, 1, before)}
        weights = OPS[y.op].run([np.eye(before, dtype=np.float32)[None, :, None]], params, x.dtype)
        image = fn.conv(image.transpose((0, 1, 3, 2)), x.graph.constant(weights.transpose(0, 2, 3, 1), x.dtype))
    return image.transpose(fn.inverse(_CHANNELS_FIRST))


@finishing("Transpose")
def transpose_in_two_steps(y: Tensor) -> Tensor | None:
    """Transpose(x) of five axes -> two of four. The HTP takes about forty times as long for one of five."""
    shape, perm = joined_axes(y.inputs[0].shape, y.params["perm"])
    if len(shape) != 5 or perm == FAST_AT_RANK_5 or y.size < MIN_VALUES or not y.is_float:
        return None
    firsts = [first for first in itertools.permutations(range(5)) if perm[4] != 4 or first[4] == 4]
    routes = [(first, [first.index(axis) for axis in perm]) for first in firsts]
    costs = [_tiles(shape, first) + _tiles(_permuted(shape, first), second) for first, second in routes]
    x = y.inputs[0].reshape(shape)
    for step in routes[costs.index(min(costs))]:
        joined, order = fewest_axes(x, step)
        x = joined.transpose(order).reshape(_permuted(x.shape, step))
    return x.reshape(y.shape) if min(costs) < math.inf else None


def _tiles(shape: Shape, perm: Sequence[int]) -> float:
    """That a Transpose reads and writes."""
    joined, order = joined_axes(shape, perm)
    return tiles(joined) + tiles(_permuted(joined, order)) if len(joined) <= 4 else math.inf


def _permuted(shape: Shape, perm: Sequence[int]) -> Shape:
    return tuple(shape[axis] for axis in perm)
