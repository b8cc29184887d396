"""Other forms of the same convolution that fill the HTP's tiles better."""

import functools
import itertools
import math

from qnnconv.graph import Tensor
from qnnconv.graph import functions as fn
from qnnconv.graph.rewrite import Rules
from qnnconv.passes.optimize.affine import has_weights
from qnnconv.passes.optimize.tiles import TILE_DEPTH, TILE_HEIGHT, depth_tiles

MAX_USEFUL_SHARE = 0.8  # of a dilated window's taps that meet the image; with more, adding them up costs too much
MIN_DEPTH_BY_TAPS = 256  # channels; with fewer, a tap costs less than adding it
MAX_BAND_VALUES = (
    2**19
)  # in the rows that one band of results reads; beyond it the SDK's dilated Conv slows severalfold
MAX_SEPARATE_TAPS = 9
MAX_SPLIT_BATCH, MIN_SPLIT_PIXELS = 64, 100  # many small images gain nothing from being split
HALVED_SIZES = range(2**19, 2**21)  # values; fewer gain nothing, and more spill
MAX_HALVED_WEIGHTS = 2**18  # larger ones stay whole, so that graphs of other shapes can share them
TILE_OVERHEAD = 5  # what writing a tile costs, in products of one tile by one block of weights

rules = Rules()
finishing = Rules()
float_rules = Rules()  # their partial results would each be rounded to codes


def is_plain(conv: Tensor) -> bool:
    """A dense, undilated 2-D convolution with constant weights."""
    return conv.op == "Conv2d" and conv.params["group"] == 1 and conv.params["dilation"] == (1, 1) and has_weights(conv)


def is_pointwise(conv: Tensor) -> bool:
    return is_plain(conv) and conv.inputs[1].shape[:2] == (1, 1) and conv.inputs[0].shape[:3] == conv.shape[:3]


@rules("Conv2d")
def drop_taps_of_padding(conv: Tensor) -> Tensor | None:
    """Conv(x, w) -> Conv(x, Slice(w)), without the rows and columns of the window that only ever meet padding."""
    x, w, bias = conv.inputs
    kept, pads = [], []
    geometry = (conv.params[key] for key in ("stride", "dilation", "pad_amount"))
    for size, count, taps, step, gap, (before, after) in zip(x.shape[1:], conv.shape[1:], w.shape, *geometry):
        first = max(-(((count - 1) * step - before) // gap), 0)
        stop = max(min((size - 1 + before) // gap + 1, taps), taps - after // gap)
        first = min(first, before // gap)
        kept.append(range(first, stop))
        pads.append((before - first * gap, after - (taps - stop) * gap))
    if not w.is_constant or not all(kept) or tuple(map(len, kept)) == w.shape[:2]:
        return None
    gaps = tuple(gap if len(taps) > 1 else 1 for gap, taps in zip(conv.params["dilation"], kept))
    filters = fn.sliced(w, [*kept, *map(range, w.shape[2:])])
    return conv.with_inputs(x, filters, bias, pad_amount=tuple(pads), dilation=gaps)


@float_rules("Conv2d")
def convolve_tap_by_tap(conv: Tensor) -> Tensor | None:
    """Dilated Conv(x) -> the sum of Pad(Conv1x1(Slice(x))), each over only the pixels that its tap meets."""
    x, w, bias = conv.inputs
    gaps, pads = conv.params["dilation"], conv.params["pad_amount"]
    if conv.params["group"] != 1 or conv.params["stride"] != (1, 1) or max(gaps) < 3 or not has_weights(conv):
        return None
    if x.shape[3] < MIN_DEPTH_BY_TAPS or min(w.shape[:2]) == 1 or math.prod(w.shape[:2]) > MAX_SEPARATE_TAPS:
        return None
    # Along each axis, for each tap: its place in the window, its offset, and the results that it adds to.
    reaches = [
        [
            (tap, at, range(max(-at, 0), min(size - at, count)))
            for tap, at in enumerate(range(-pad, taps * gap - pad, gap))
        ]
        for size, count, taps, gap, (pad, _) in zip(x.shape[1:], conv.shape[1:], w.shape, gaps, pads)
    ]
    met = math.prod(sum(len(span) for _, _, span in axis) for axis in reaches)
    band = (TILE_HEIGHT + (w.shape[0] - 1) * gaps[0]) * math.prod(x.shape[2:])
    is_wasteful = met <= MAX_USEFUL_SHARE * math.prod(conv.shape[1:3] + w.shape[:2])
    if not met or not (is_wasteful or (band > MAX_BAND_VALUES and x.shape[3] > conv.shape[3])):
        return None
    terms = []
    for (row, down, rows), (column, across, columns) in itertools.product(*reaches):
        if rows and columns:
            pixels = fn.slice_axis(x, 1, rows.start + down, rows.stop + down)
            pixels = fn.slice_axis(pixels, 2, columns.start + across, columns.stop + across)
            tap = fn.slice_axis(fn.slice_axis(w, 0, row, row + 1), 1, column, column + 1)
            margins = [(span.start, count - span.stop) for span, count in zip((rows, columns), conv.shape[1:])]
            terms.append(fn.pad(fn.conv(pixels, tap), [(0, 0), *margins, (0, 0)]))
    return functools.reduce(Tensor.__add__, terms) + bias


@float_rules("Conv2d")
def convolve_before_upsampling(conv: Tensor) -> Tensor | None:
    """Conv1x1(Upsample(x)) -> Upsample(Conv1x1(x)), and Conv3x3(Upsample(x)) by two -> TransposeConv4x4(x).

    Each result then sums four distinct pixels rather than nine that repeat.
    """
    larger, w, bias = conv.inputs
    if larger.op != "Upsample" or not is_plain(conv) or conv.shape[:3] != larger.shape[:3]:
        return None
    (x,) = larger.inputs
    if is_pointwise(conv) and x.size < larger.size:
        return conv.with_inputs(x, w, bias).apply("Upsample", shape=conv.shape)
    doubles = larger.shape[1:3] == (2 * x.shape[1], 2 * x.shape[2]) and min(x.shape[1:3]) >= TILE_HEIGHT
    if not (doubles and w.shape[:2] == (3, 3) and conv.params["pad_amount"] == ((1, 1), (1, 1))):
        return None
    for axis in (0, 1):
        w = fn.pad_axis(fn.flip(w, axis), axis, 0, 1) + fn.pad_axis(fn.flip(w, axis), axis, 1, 0)
    return x.apply("TransposeConv2d", w, bias, stride=(2, 2), pad_amount=((1, 1), (1, 1)))


@float_rules("ReduceMean")
def average_before_widening(mean: Tensor) -> Tensor | None:
    """ReduceMean(Conv1x1(x)) over pixels -> Conv1x1(ReduceMean(x)), where `x` has fewer channels."""
    (conv,) = mean.inputs
    if not is_pointwise(conv) or 3 in mean.params["axes"]:
        return None
    x, w, bias = conv.inputs
    return conv.with_inputs(mean.with_inputs(x), w, bias) if depth_tiles(x.shape[3]) < depth_tiles(w.shape[3]) else None


@float_rules("Conv2d")
def stride_over_pairs_of_images(conv: Tensor) -> Tensor | None:
    """Conv(x) in steps of two -> Concat of the same for each two images. Over more, it is up to 20 times slower."""
    x, w, bias = conv.inputs
    if conv.params["stride"] != (2, 2) or not 2 < x.shape[0] <= MAX_SPLIT_BATCH or min(w.shape[:2]) < 3:
        return None
    if math.prod(x.shape[1:3]) < MIN_SPLIT_PIXELS or 2 * x.shape[3] <= TILE_DEPTH:
        return None
    return fn.concat([conv.with_inputs(fn.slice_axis(x, 0, at, at + 2), w, bias) for at in range(0, x.shape[0], 2)], 0)


@finishing("Gelu")
def activate_by_halves(y: Tensor) -> Tensor | None:
    """Gelu(Conv1x1(x)) -> Concat of the same for each half of the channels, which the HTP schedules a little better."""
    (conv,) = y.inputs
    if not (is_pointwise(conv) and conv.has_one_reader) or y.size not in HALVED_SIZES or y.shape[3] % (4 * TILE_DEPTH):
        return None
    x, w, bias = conv.inputs
    if w.size > MAX_HALVED_WEIGHTS:
        return None
    halves = [y.shape[3] // 2] * 2
    parts = zip(fn.split(w, 3, halves), fn.split(bias, 0, halves))
    return fn.concat([y.with_inputs(conv.with_inputs(x, *part)) for part in parts], 3)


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
