"""Other forms of the same convolution that fill the HTP's tiles better."""

import math

from qnnconv.graph import Tensor
from qnnconv.graph import functions as fn
from qnnconv.graph.rewrite import Rules
from qnnconv.passes.optimize.affine import has_weights
from qnnconv.passes.optimize.tiles import TILE_DEPTH, depth_tiles, round_up

MIN_PIXELS = 256  # eight tiles; a smaller image leaves little to gain
TILE_OVERHEAD = 5  # what writing a tile costs, in products of one tile by one block of weights

rules = Rules()


def is_plain(conv: Tensor) -> bool:
    """A dense, undilated 2-D convolution with constant weights."""
    return conv.op == "Conv2d" and conv.params["group"] == 1 and conv.params["dilation"] == (1, 1) and has_weights(conv)


def is_pointwise(conv: Tensor) -> bool:
    return is_plain(conv) and conv.inputs[1].shape[:2] == (1, 1) and conv.inputs[0].shape[:3] == conv.shape[:3]


@rules("Conv2d")
def space_to_depth_stem(conv: Tensor) -> Tensor | None:
    """Strided Conv(x) of few channels -> unstrided Conv(SpaceToDepth(x)). Three channels fill a tenth of a tile."""
    x, w, bias = conv.inputs
    block = conv.params["stride"]
    if not is_plain(conv) or block == (1, 1) or 2 * x.shape[3] > TILE_DEPTH or math.prod(x.shape[:3]) < MIN_PIXELS:
        return None
    if any(taps < step for taps, step in zip(w.shape, block)):
        return None
    fills, weight_pads, pads = [], [], []
    axes = zip(x.shape[1:], w.shape, block, conv.params["pad_amount"], conv.shape[1:])
    for size, taps, step, (before, _), count in axes:
        lead = -before % step  # the window then starts at the edge of a block
        blocks, first = round_up(lead + taps, step) // step, (before + lead) // step
        kept = min(round_up(size, step) // step, count - 1 + blocks - first)
        fills.append((0, kept * step - size))
        weight_pads.append((lead, blocks * step - lead - taps))
        pads.append((first, count - 1 + blocks - first - kept))
    pixels = _space_to_depth(fn.pad(x, [(0, 0), *fills, (0, 0)]), block)
    padded = fn.pad(w, [*weight_pads, (0, 0), (0, 0)])
    height, width = padded.shape[0] // block[0], padded.shape[1] // block[1]
    filters = padded.reshape((height, block[0], width, -1, w.shape[3])).transpose((0, 2, 1, 3, 4))
    return fn.conv(pixels, filters.reshape((height, width, -1, w.shape[3])), bias, pads=pads)


@rules("Conv2d")
def merge_convolutions(second: Tensor) -> Tensor | None:
    """Conv1x1(Conv(x, a), b) -> Conv(x, a @ b), where that is less work."""
    first, w, bias = second.inputs
    if not (is_pointwise(second) and is_plain(first) and first.has_one_reader):
        return None
    x, inner, inner_bias = first.inputs
    if _work(inner.shape, w.shape[3]) >= _work(inner.shape, inner.shape[3]) + _work(w.shape, w.shape[3]):
        return None
    if math.prod(inner.shape[:3]) * w.shape[3] > 2 * (inner.size + w.size) + 2**16:  # more weights to fetch
        return None
    matrix = w.reshape(w.shape[2:])
    return first.with_inputs(x, fn.matmul(inner, matrix), fn.matmul(inner_bias, matrix) + bias)


def _work(w: tuple[int, ...], outputs: int) -> int:
    return depth_tiles(outputs) * (w[0] * w[1] * depth_tiles(w[2]) + TILE_OVERHEAD)


def _space_to_depth(x: Tensor, block: tuple[int, int]) -> Tensor:
    if block[0] == 1:
        return x.reshape((*x.shape[:2], x.shape[2] // block[1], -1))
    return x.apply("SpaceToDepth", block_size=block)
