"""Strides and dilations that the HTP is slow at, turned into neighbouring pixels by a SpaceToDepth."""

import math

import numpy as np

from qnnconv.graph import Tensor
from qnnconv.graph import functions as fn
from qnnconv.graph.convolutions import depth_to_space, is_depthwise
from qnnconv.graph.rewrite import Rules
from qnnconv.passes.canonicalize.movement import spans
from qnnconv.passes.optimize.affine import has_weights
from qnnconv.passes.optimize.blocks import MIN_PIXELS, PIXEL, blocked, can_unstride, in_blocks, space_to_depth
from qnnconv.passes.optimize.tiles import TILE_DEPTH, TILE_HEIGHT, conv_cycles, move_cycles

DILATED_SLOWDOWN = 3  # the least that the sweep of cliffs shows for a depthwise convolution

dilations = Rules()
rules = Rules()


@dilations("Conv2d")
def dilate_by_space_to_depth(conv: Tensor) -> Tensor | None:
    """Dilated depthwise Conv(x) -> DepthToSpace(Conv(SpaceToDepth(x))), whose taps are then neighbours."""
    x, w, bias = conv.inputs
    block, pads = conv.params["dilation"], conv.params["pad_amount"]
    if block == PIXEL or not (is_depthwise(conv) and has_weights(conv)) or conv.params["stride"] != PIXEL:
        return None
    if conv.shape != x.shape or x.shape[1] == 1 or any(pad % side for sides, side in zip(pads, block) for pad in sides):
        return None
    shape = blocked(x.shape, block)
    plain = conv_cycles(x.shape, w.shape, True)
    if conv_cycles(shape, w.shape, True) + 2 * move_cycles(x.shape, shape) > DILATED_SLOWDOWN * plain:
        return None
    fills = [(0, -size % side) for size, side in zip(x.shape[1:], block)]
    pixels, copies = space_to_depth(fn.pad(x, [(0, 0), *fills, (0, 0)]), block), math.prod(block)
    margins = [(before // side, after // side) for (before, after), side in zip(pads, block)]
    y = fn.conv(pixels, fn.tile(w, (1, 1, 1, copies)), fn.tile(bias, [copies]), pads=margins, group=shape[3])
    return fn.sliced(depth_to_space(y, block), list(map(range, conv.shape)))


@rules("Conv2d")
def space_to_depth_for_stride(conv: Tensor) -> Tensor | None:
    """Strided Conv(x) -> unstrided Conv(SpaceToDepth(x)). The HTP strides fast only by two in both directions."""
    stride, window = conv.params["stride"], conv.inputs[1].shape[:2]
    overlaps = can_unstride(conv) and window != stride and conv.shape[1] > 1
    return in_blocks(conv, PIXEL) if overlaps and stride != (2, 2) and (window[0], stride[1]) != (1, 2) else None


@rules("Conv2d")
def subsample_before_scaling(conv: Tensor) -> Tensor | None:
    """Strided depthwise Conv1x1(x) -> Conv1x1(Slice(x)), whose Slice the next rule speeds up."""
    (x, w, bias), (down, across) = conv.inputs, conv.params["stride"]
    if not is_depthwise(conv) or w.shape[:2] != PIXEL or across == 1 or np.any(conv.params["pad_amount"]):
        return None
    if x.shape[1] < TILE_HEIGHT:
        return None
    return conv.with_inputs(
        fn.slice_axis(fn.slice_axis(x, 1, 0, None, down), 2, 0, None, across), w, bias, stride=PIXEL
    )


@rules("Slice")
def space_to_depth_for_slice(y: Tensor) -> Tensor | None:
    """Slice(x) of every nth column -> Slice(SpaceToDepth(x)) of one pixel's channels, which is 20 times as fast."""
    (x,), ranges = y.inputs, spans(y)
    if x.rank != 4 or not x.is_float or ranges[2].step < 2 or ranges[1].step < 1 or x.shape[1] < TILE_HEIGHT:
        return None
    if x.size < MIN_PIXELS * TILE_DEPTH or 2 * x.shape[3] < TILE_DEPTH or ranges[3] != range(x.shape[3]):
        return None
    rows, columns = ranges[1:3]
    block = (rows.step, columns.step)
    whole = fn.pad(x, [(0, 0), *((0, -size % side) for size, side in zip(x.shape[1:], block)), (0, 0)])
    first = (rows.start % rows.step * columns.step + columns.start % columns.step) * x.shape[3]
    kept = [range(span.start // span.step, span.start // span.step + len(span)) for span in (rows, columns)]
    return fn.sliced(space_to_depth(whole, block), [ranges[0], *kept, range(first, first + x.shape[3])])
