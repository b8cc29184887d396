"""Images of few channels in blocked form, where each block of pixels is the channels of one.

Three channels fill a tenth of a tile. A convolution goes over to blocks where that takes fewer cycles, and leaves a
DepthToSpace behind it. That sinks below elementwise ops, until a SpaceToDepth cancels it or the blocks must be undone.
"""

import math
from typing import NamedTuple

import numpy as np

from qnnconv.graph import Kind, Shape, Tensor, Trait
from qnnconv.graph import functions as fn
from qnnconv.graph.convolutions import depth_to_space, is_depthwise
from qnnconv.graph.rewrite import Rules
from qnnconv.passes.optimize.affine import has_weights
from qnnconv.passes.optimize.convolutions import is_plain, merge_convolutions
from qnnconv.passes.optimize.tiles import (
    TILE_DEPTH,
    VECTOR_CYCLES,
    conv_cycles,
    move_cycles,
    round_up,
    tiles,
)

Block = tuple[int, ...]  # its height and width

MIN_PIXELS = 256  # eight tiles; a smaller image leaves little to gain
MIN_GAIN = 0.15  # of a convolution's own cycles, which are only modelled
MAX_BLOCKED_DEPTH = 256  # channels; more never pay, since the filters grow with their square
MIN_LONG_FILTER, MAX_SIGNAL_DEPTH = 16, 2048
PIXEL: Block = (1, 1)
_BLOCKS = ((1, 2), (1, 4), (1, 8), (2, 2))

stems = Rules()
rules = Rules()  # for graphs that stay float
finishing = Rules()


@stems("Conv2d")
def space_to_depth_stem(conv: Tensor) -> Tensor | None:
    """Strided Conv(x) of few channels -> unstrided Conv(SpaceToDepth(x))."""
    return in_blocks(conv, PIXEL) if _is_stem(conv) else None


@rules("Conv2d")
def convolve_in_blocks(conv: Tensor) -> Tensor | None:
    """Conv(x, w) -> DepthToSpace(Conv(SpaceToDepth(x), w for a whole block of results))."""
    x = conv.inputs[0]
    is_thin = 2 * min(x.shape[3], conv.shape[3]) <= TILE_DEPTH or x.op == "DepthToSpace"
    if not (is_thin and has_weights(conv) and conv.params["dilation"] == PIXEL) or conv.inputs[1].encoding:
        return None
    if math.prod(conv.shape[:3]) < MIN_PIXELS or conv.shape[1] == 1:  # signals are folded instead
        return None
    blocks = [*([x.params["block_size"]] if x.op == "DepthToSpace" else []), *_BLOCKS]
    costs = {block: _blocked_cycles(conv, block) for block in blocks if _fits(conv, block)}
    best = min(costs, key=costs.__getitem__, default=PIXEL)
    margin = MIN_GAIN * conv_cycles(conv.shape, conv.inputs[1].shape, is_depthwise(conv))
    if best == PIXEL or costs[best] + margin >= _blocked_cycles(conv, PIXEL):
        return None
    return depth_to_space(in_blocks(conv, best), best)


@rules("Conv2d")
def convolve_signal_in_blocks(conv: Tensor) -> Tensor | None:
    """As `convolve_in_blocks`, for a long filter over a signal of few channels. A block fills a tile's depth."""
    x, w, _ = conv.inputs
    (_, stride), (rows, (before, after)) = conv.params["stride"], conv.params["pad_amount"]
    count = TILE_DEPTH // (stride * x.shape[3])
    if not is_plain(conv) or w.encoding or x.shape[1] > 1 or w.shape[0] > 1 or any(rows) or x.shape[2] < MIN_PIXELS:
        return None
    if count < 2 or w.shape[1] < max(stride, MIN_LONG_FILTER) or count * conv.shape[3] > MAX_SIGNAL_DEPTH:
        return None
    whole = conv.with_inputs(*conv.inputs, pad_amount=(rows, (before, after + -conv.shape[2] % count * stride)))
    return fn.slice_axis(depth_to_space(in_blocks(whole, (1, count)), (1, count)), 2, 0, conv.shape[2])


@rules("TransposeConv2d")
def spread_by_depth_to_space(conv: Tensor) -> Tensor | None:
    """TransposeConv(x) -> DepthToSpace(Conv1x1(x)), for a thin result whose windows do not overlap."""
    x, w, bias = conv.inputs
    block = conv.params["stride"]
    if (
        w.shape[:2] != block
        or np.any(conv.params["pad_amount"])
        or conv.shape[3] >= TILE_DEPTH
        or not has_weights(conv)
    ):
        return None
    goes_on = all(y.is_a("Conv2d", "TransposeConv2d") and _is_thin(y) for y in _followers(conv)[1])
    if not (_is_thin(conv) or goes_on):
        return None
    filters = w.transpose((2, 0, 1, 3)).reshape((1, 1, x.shape[3], -1))
    return depth_to_space(fn.conv(x, filters, fn.tile(bias, [math.prod(block)])), block)


@rules("PixelShuffle")
def shuffle_channels_in_weights(y: Tensor) -> Tensor | None:
    """PixelShuffle(Conv(x, w)) -> DepthToSpace(Conv(x, w with its outputs in another order))."""
    (conv,), block = y.inputs, y.params["block_size"]
    ordered = reordered(conv, np.arange(conv.shape[3]).reshape(y.shape[3], -1).T.ravel().tolist())
    return None if ordered is None else depth_to_space(ordered, block)


@rules("DepthToSpace")
def merge_depth_to_space(y: Tensor) -> Tensor | None:
    """DepthToSpace(DepthToSpace(x)) -> DepthToSpace(x with its channels in another order)."""
    (inner,) = y.inputs
    if inner.op != "DepthToSpace" or not inner.has_one_reader or not y.is_float:
        return None
    (x,), outer_block, inner_block = inner.inputs, y.params["block_size"], inner.params["block_size"]
    if x.shape[3] > MAX_BLOCKED_DEPTH:
        return None
    order = np.arange(x.shape[3]).reshape(*inner_block, *outer_block, -1).swapaxes(1, 2).ravel()
    return depth_to_space(_channels(x, order), _times(inner_block, outer_block))


rules("Conv2d")(merge_convolutions)


@rules(Kind.ELEMENTWISE)
def sink_depth_to_space(y: Tensor) -> Tensor | None:
    """f(DepthToSpace(x)) -> DepthToSpace(f(x)), where that fills the tiles no worse."""
    lead = next((x for x in y.inputs if x.op == "DepthToSpace" and x.shape == y.shape), None)
    if lead is None or y.is_a(Trait.CAST) or not y.is_float or tiles(lead.inputs[0].shape) > tiles(y.shape):
        return None
    block = lead.params["block_size"]
    if not all(_is_free_in_blocks(x, y.shape, block) for x in y.inputs):
        return None
    return depth_to_space(y.with_inputs(*(_operand_in_blocks(x, block) for x in y.inputs)), block)


@finishing("SpaceToDepth", "DepthToSpace")
def reshape_flat_blocks(y: Tensor) -> Tensor | None:
    """SpaceToDepth(x) and DepthToSpace(x) -> Reshape(x), for blocks that are one pixel high."""
    return y.inputs[0].reshape(y.shape) if y.params["block_size"][0] == 1 else None


def reordered(y: Tensor, order: list[int], reach: int = 4) -> Tensor | None:
    """Its channels in another order, if weights can give them so at no cost."""
    if y.is_constant:
        return y if y.shape[3] == 1 else fn.take(y, order, 3)
    if not y.has_one_reader or not reach:
        return None
    if is_plain(y):
        x, w, bias = y.inputs
        return y.with_inputs(x, fn.take(w, order, 3), fn.take(bias, order, 0))
    if not y.is_a(Kind.ELEMENTWISE) or any(x.shape != y.shape and not x.is_constant for x in y.inputs):
        return None
    operands = [each for x in y.inputs if (each := reordered(x, order, reach - 1)) is not None]
    return y.with_inputs(*operands) if len(operands) == len(y.inputs) else None


def _is_thin(y: Tensor) -> bool:
    return 4 * y.shape[3] <= TILE_DEPTH


def _is_stem(conv: Tensor) -> bool:
    return can_unstride(conv) and 2 * conv.inputs[0].shape[3] <= TILE_DEPTH


def can_unstride(conv: Tensor) -> bool:
    if not is_plain(conv) or conv.params["stride"] == PIXEL or math.prod(conv.inputs[0].shape[:3]) < MIN_PIXELS:
        return False
    return all(taps >= step for taps, step in zip(conv.inputs[1].shape, conv.params["stride"]))


def _times(a: Block, b: Block) -> Block:
    return (a[0] * b[0], a[1] * b[1])


def blocked(shape: Shape, block: Block) -> Shape:
    return (shape[0], -(-shape[1] // block[0]), -(-shape[2] // block[1]), shape[3] * math.prod(block))


def _fits(conv: Tensor, block: Block) -> bool:
    x, w, _ = conv.inputs
    depths = blocked(x.shape, _times(block, conv.params["stride"]))[3], blocked(conv.shape, block)[3]
    is_whole = all(size % step == 0 for size, step in zip(conv.shape[1:], block))
    reads_all = all(taps >= step for taps, step in zip(w.shape, conv.params["stride"]))
    return is_whole and reads_all and max(depths) <= MAX_BLOCKED_DEPTH


class _Axis(NamedTuple):
    """How a convolution runs over blocks along one axis."""

    fill: int  # pixels added to the image, or cut from it, to make whole blocks
    lead: int  # zeros before the window, which then starts at the edge of a block
    taps: int
    pads: tuple[int, int]


def _axes(conv: Tensor, block: Block) -> list[_Axis]:
    x, w, _ = conv.inputs
    axes = []
    for at, (side, stride, (before, _)) in enumerate(zip(block, conv.params["stride"], conv.params["pad_amount"])):
        size, count, step = x.shape[1 + at], conv.shape[1 + at] // side, side * stride
        lead = -before % step
        taps, first = round_up(lead + w.shape[at] + step - stride, step) // step, (before + lead) // step
        kept = min(round_up(size, step) // step, count - 1 + taps - first)
        axes.append(_Axis(kept * step - size, lead, taps, (first, count - 1 + taps - first - kept)))
    return axes


def in_blocks(conv: Tensor, block: Block) -> Tensor:
    """SpaceToDepth(conv) as an unstrided convolution."""
    x, _, bias = conv.inputs
    w, stride, axes = _dense_filters(conv), conv.params["stride"], _axes(conv, block)
    step = _times(block, stride)
    phases = []
    for place in np.ndindex(*block):
        leads = [axis.lead + at * each for axis, at, each in zip(axes, place, stride)]
        margins = [(lead, axis.taps * side - lead - taps) for axis, lead, side, taps in zip(axes, leads, step, w.shape)]
        phases.append(fn.pad(w, [*margins, (0, 0), (0, 0)]))
    (rows, columns), outputs = (axis.taps for axis in axes), len(phases) * w.shape[3]
    filters = fn.concat(phases, 3).reshape((rows, step[0], columns, -1, outputs)).transpose((0, 2, 1, 3, 4))
    pixels = space_to_depth(fn.pad(x, [(0, 0), *((0, axis.fill) for axis in axes), (0, 0)]), step)
    biases = fn.tile(bias, [len(phases)])
    return fn.conv(pixels, filters.reshape((rows, columns, -1, outputs)), biases, pads=[axis.pads for axis in axes])


def _dense_filters(conv: Tensor) -> Tensor:
    x, w, _ = conv.inputs
    if (groups := conv.params["group"]) == 1:
        return w
    same_group = np.kron(np.eye(groups), np.ones((x.shape[3] // groups, w.shape[3] // groups)))
    return fn.tile(w, (1, 1, groups, 1)) * same_group


def space_to_depth(x: Tensor, block: Block) -> Tensor:
    if x.op == "DepthToSpace":
        height, width = x.params["block_size"]
        if (height, width) == block:
            return x.inputs[0]
        if height == 1 and block[1] % width == 0:
            return space_to_depth(x.inputs[0], (block[0], block[1] // width))
    return x if block == PIXEL else x.apply("SpaceToDepth", block_size=block)


def _blocked_cycles(conv: Tensor, block: Block) -> int:
    """Of the convolution, the elementwise ops after it, and the changes of layout before and after those."""
    x, w, _ = conv.inputs
    result = blocked(conv.shape, block)
    if block == PIXEL and not _is_stem(conv):
        read, own = x.shape, conv_cycles(result, w.shape, is_depthwise(conv) and x.shape[3] > 1)
    else:
        read = blocked(x.shape, _times(block, conv.params["stride"]))
        own = conv_cycles(result, (*(axis.taps for axis in _axes(conv, block)), read[3], result[3]))
    stored = x.inputs[0].shape if x.op == "DepthToSpace" and x.has_one_reader else x.shape
    entering = 0 if stored == read else move_cycles(stored, x.shape) + move_cycles(x.shape, read)
    followers, readers = _followers(conv)
    wanted = {blocked(conv.shape, y.params["stride"]) if _is_stem(y) else conv.shape for y in readers}
    leaving = sum(move_cycles(result, conv.shape) + move_cycles(conv.shape, each) for each in wanted - {result})
    # A thin convolution, or a second DepthToSpace, may well go on in the same blocks.
    goes_on = all(y.op == "DepthToSpace" or (y.op == "Conv2d" and y.shape[3] < TILE_DEPTH) for y in readers)
    return entering + own + len(followers) * VECTOR_CYCLES * tiles(result) + (leaving // 2 if goes_on else leaving)


def _followers(conv: Tensor) -> tuple[list[Tensor], list[Tensor]]:
    """The elementwise ops that need only this result and small operands, and the other ops that read any of them."""
    inside, readers = [conv], dict[Tensor, None]()
    for x in inside:
        for y in x.readers:
            is_local = y.is_a(Kind.ELEMENTWISE) and all(each in inside or _is_per_channel(each) for each in y.inputs)
            if is_local and y not in inside:
                inside.append(y)
            readers[y] = None
    return inside[1:], [y for y in readers if y not in inside]


def _is_per_channel(x: Tensor) -> bool:
    return x.shape[1:3] == PIXEL and x.is_constant


def _is_free_in_blocks(x: Tensor, shape: Shape, block: Block) -> bool:
    if x.shape != shape:
        return _is_per_channel(x)
    is_enlarged = x.op == "Upsample" and x.shape[1:3] == _times(x.inputs[0].shape[1:3], block)
    is_spread = x.op == "DepthToSpace" and x.params["block_size"] == block
    return is_spread or (is_enlarged and blocked(shape, block)[3] <= MAX_BLOCKED_DEPTH)


def _operand_in_blocks(x: Tensor, block: Block) -> Tensor:
    if x.is_constant:
        return x if x.shape[3] == 1 else fn.tile(x, (1, 1, 1, math.prod(block)))
    source = x.inputs[0]
    return _channels(source, np.tile(np.arange(x.shape[3]), math.prod(block))) if x.op == "Upsample" else source


def _channels(x: Tensor, wanted: np.ndarray) -> Tensor:
    """Picks channels by a 1×1 convolution, which is exact, and far faster than a Gather."""
    return fn.conv(x, x.graph.constant(np.eye(x.shape[3])[None, None, :, wanted], x.dtype))
