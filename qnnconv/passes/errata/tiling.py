"""Layers that go wrong where the SDK cuts their tensors into tiles or parts."""

import math

from qnnconv.graph import Tensor, Trait
from qnnconv.graph import functions as fn
from qnnconv.graph.convolutions import is_depthwise
from qnnconv.graph.errata import Errata, barrier
from qnnconv.graph.ops.definition import resized
from qnnconv.graph.rewrite import either_order
from qnnconv.passes.canonicalize.qdq_integers import known_encoding
from qnnconv.passes.errata.barriers import FOLDED_ROWS
from qnnconv.passes.optimize.tiles import TILE_DEPTH, TILE_HEIGHT, depth_tiles
from qnnconv.passes.quantize.integer_forms import selects

MAX_TERMS = 63_488  # the longest sum that was right on the emulator; one of 64,000 terms was noise
MAX_UNSPLIT_SIZE = 2**20  # fp16 values that fill the smallest VTCM, 2 MB; the SDK cuts a larger tensor into parts

erratum = Errata("Layers")


@erratum("Conv2d")
def separate_residual_from_groups(conv: Tensor) -> Tensor | None:
    """Conv(f(a + b)) -> Conv(barrier(f(a + b))). In fp16, a grouped Conv of over 32 channels gives almost zeros after
    an Add and a LeakyRelu, PRelu, Clip, HardSwish, Gelu or SiLU."""
    x, w, bias = conv.inputs
    if conv.params["group"] == 1 or x.shape[-1] <= TILE_DEPTH or (is_depthwise(conv) and conv.shape[-1] == x.shape[-1]):
        return None
    total = _activated(x.before("Reshape", "Pad"))
    if total is None or total.op != "Add" or total.inputs[0].shape != total.inputs[1].shape:
        return None
    return conv.with_inputs(barrier(x), w, bias)


def _activated(y: Tensor) -> Tensor | None:
    """The argument of an activation, other than Relu, that the SDK fuses into an Add."""
    if y.is_a("Prelu", "Clip", "HardSwish", "Gelu") or (y.is_a("Max", "Min") and y.inputs[1].is_constant):
        return y.inputs[0].before("Reshape")
    if y.op == "Mul":
        return next((x.before("Reshape") for x, gate in either_order(y) if gate.op == "Sigmoid"), None)
    return None


@erratum("Conv2d")
def stack_signals_as_rows(conv: Tensor) -> Tensor | None:
    """Conv(Conv(x)) -> the same with the batch as the rows of one image. Over a batch, a causal or unevenly padded
    Conv1d that feeds an evenly padded one is wrong at each eighth of the signal."""
    if not _is_padded_conv1d_of_batch(conv):
        return None
    x, w, bias = conv.inputs
    rows = x.reshape((1, x.shape[0], *x.shape[2:]))
    feeds_even = any(_is_padded_conv1d_of_batch(reader) and _is_even(reader) for reader in conv.readers)
    is_first = feeds_even and not _is_even(conv) and conv.shape[2] % FOLDED_ROWS == 0
    if not (is_first or rows.op == "Conv2d"):  # the second follows the first, to save two changes of layout
        return None
    return conv.with_inputs(rows, w, bias, stride=(1, conv.params["stride"][1])).reshape(conv.shape)


def _is_padded_conv1d_of_batch(y: Tensor) -> bool:
    if y.op != "Conv2d":
        return False
    (x, w, _), (vertical, horizontal) = y.inputs, y.params["pad_amount"]
    return x.shape[0] > 1 and x.shape[1] == w.shape[0] == 1 and any(horizontal) and not any(vertical)


def _is_even(conv: Tensor) -> bool:
    left, right = conv.params["pad_amount"][1]
    return bool(left == right)


@erratum("GroupNorm")
def repeat_rows_of_flat_image(norm: Tensor) -> Tensor | None:
    """GroupNorm(x) -> Slice(GroupNorm(Concat(x, x))). In 8 or 16 bits, GroupNorm gives noise for an image of up to 8
    rows whose channels fill 3, 5, 7 or any greater odd number of tiles of 32."""
    x, *vectors = norm.inputs
    height, tiles = x.shape[1], depth_tiles(x.shape[-1])
    if height > TILE_HEIGHT or tiles == 1 or tiles % 2 == 0 or not _runs_on_codes(norm):
        return None
    taller = fn.concat([x] * (TILE_HEIGHT // height + 1), 1)  # with the same mean and variance
    return fn.slice_axis(norm.with_inputs(taller, *vectors), 1, 0, height)


@erratum(Trait.PRODUCT)
def split_long_sum(y: Tensor) -> Tensor | None:
    """product(x, w) -> product(x1, w1) + product(x2, w2). In fp16, a MatMul or a convolution gives noise if each result
    sums more than 63,488 terms, counting every tap of every channel."""
    x, w = y.inputs[:2]
    terms = x.shape[-1] if y.op == "MatMul" else math.prod(w.shape[:-1])
    if terms <= MAX_TERMS or not y.is_float or (_runs_on_codes(y) and (w.encoding or known_encoding(w))):
        return None
    if y.op == "MatMul" or w.shape[-2] > 1:
        return _by_halves_of_channels(y)
    return None if y.op == "TransposeConv2d" else _by_halves_of_window(y)


@erratum("ReduceSum", "ReduceMean")
def reduce_large_image_by_axes(y: Tensor) -> Tensor | None:
    """Reduce(x, axes) -> one Reduce for each axis. In fp16, a sum or a mean over the rows and columns of an image that
    does not fit in VTCM adds up its parts in fp16, where they stall or saturate."""
    (x,), axes = y.inputs, y.params["axes"]
    if len(axes) < 2 or x.size <= MAX_UNSPLIT_SIZE or not y.is_float or _runs_on_codes(y):
        return None
    return fn.reduce(y.op, fn.reduce(y.op, x, axes[-1:]), axes[:-1])


def _by_halves_of_channels(y: Tensor) -> Tensor:
    x, w = y.inputs[:2]
    groups = y.params.get("group", 1)
    channels = x.shape[-1] // groups
    half = channels // 2 // TILE_DEPTH * TILE_DEPTH or channels // 2  # whole tiles, where there are any
    sizes = [half, channels - half]
    by_group = x if groups == 1 else x.reshape((-1, groups, channels))
    xs = [part.reshape(resized(x.shape, x.rank - 1, -1)) for part in fn.split(by_group, -1, sizes)]
    return _sum_of_parts(y, xs, fn.split(w, -1 if y.params.get("transpose_in1") else -2, sizes))


def _by_halves_of_window(conv: Tensor) -> Tensor:
    x, w = conv.inputs[:2]
    pads = conv.params["pad_amount"]
    taps = max(w.shape[:-2])
    axis = w.shape.index(taps)
    sizes = [taps // 2, taps - taps // 2]
    first, second = (size * conv.params["dilation"][axis] for size in sizes)
    padded = fn.pad(x, [(0, 0), *pads, (0, 0)])
    xs = [fn.slice_axis(padded, axis + 1, 0, -second), fn.slice_axis(padded, axis + 1, first, None)]
    return _sum_of_parts(conv, xs, fn.split(w, axis, sizes), pad_amount=((0, 0),) * len(pads))


def _sum_of_parts(y: Tensor, xs: list[Tensor], ws: list[Tensor], **changes: object) -> Tensor:
    biases = y.inputs[2:]
    zeros = (fn.full(bias, bias.shape, 0) for bias in biases)
    return y.with_inputs(xs[0], ws[0], *biases, **changes) + y.with_inputs(xs[1], ws[1], *zeros, **changes)


def _runs_on_codes(y: Tensor) -> bool:
    """Whether its first input and its result are both quantized."""
    return known_encoding(y.inputs[0]) is not None and _ends_in_codes(y)


def _ends_in_codes(y: Tensor) -> bool:
    return all(reader.op == "FakeQuantize" or (selects(reader) and _ends_in_codes(reader)) for reader in y.readers)
