"""Keeping apart neighbouring ops that the HTP's compiler joins into something wrong."""

import numpy as np

from qnnconv.graph import Tensor
from qnnconv.graph import functions as fn
from qnnconv.graph.ops import Kind
from qnnconv.graph.rewrite import Rules

CHANNEL_BLOCK = 32
FOLDED_ROWS = 8

rules = Rules()


def barrier(x: Tensor) -> Tensor:
    """The same floats, from an op that the compiler does not see through."""
    return x.apply("Max", x)


@rules("Conv2d", "Conv3d")
def keep_wide_padding_apart(conv: Tensor) -> Tensor | None:
    """The HTP gives noise or crashes where the first windows lie wholly in the padding, even a Pad's.

    It also folds a one-row image into 8 rows, and then looks no further than the next row for what it pads.
    """
    x, w, bias = conv.inputs
    pads, source = conv.params["pad_amount"], x.inputs[0] if x.op == "Pad" else x
    parts = x.inputs if x.op == "Concat" and x.params["axis"] == x.rank - 1 else [x]
    earlier = [part.params["pad_amount"][1:-1] for part in parts if part.op == "Pad"]
    totals = np.add(pads, np.max(earlier, 0) if earlier else 0)
    reaches = np.multiply(np.subtract(w.shape[:-2], 1), conv.params["dilation"])
    height, width = source.shape[-3:-1]
    folded = height == 1 and width % FOLDED_ROWS == 0 and totals[-1].all()
    if not (((reaches > 0) & (reaches < totals[:, 0])).any() or (folded and totals[-1].max() > width // FOLDED_ROWS)):
        return None
    return conv.with_inputs(barrier(fn.pad(x, [(0, 0), *pads, (0, 0)])), w, bias, pad_amount=((0, 0),) * len(pads))


@rules("Conv2d", "Conv3d", "PoolAvg2d")
def keep_crop_apart(y: Tensor) -> Tensor | None:
    """A window with no padding before it misreads an image whose first rows or columns were sliced off."""
    x, *weights = y.inputs
    if x.op != "Slice" or not any(start for start, _, _ in x.params["ranges"][1:-1]):
        return None
    window = weights[0].shape if weights else y.params["filter_size"]
    unpadded = any(taps > 1 and not before for taps, (before, _) in zip(window, y.params["pad_amount"]))
    return y.with_inputs(barrier(x), *weights) if unpadded else None


@rules("Conv2d", "Conv3d", "PoolMax2d", "PoolAvg2d", "Pad")
def keep_unlike_paddings_apart(y: Tensor) -> Tensor | None:
    """A Pad is merged with the next op's own padding, which is only right if both fill with zeros."""
    x, *weights = y.inputs
    if not (x.op == "Pad" and x.is_float and any(map(any, y.params["pad_amount"]))):
        return None
    unlike = y.op == "PoolMax2d" or any(each.params.get("pad_constant_value") for each in (x, y))
    return y.with_inputs(barrier(x), *weights) if unlike else None


@rules("Reshape")
def keep_reshape_from_signal(y: Tensor) -> Tensor | None:
    """A padded convolution over one row or column is computed in the shape that its result is then given."""
    conv = y.inputs[0]
    if conv.op != "Conv2d" or 1 not in conv.shape[1:3] or not any(map(any, conv.params["pad_amount"])):
        return None
    rearranged = y.shape[-1:] == conv.shape[-1:] and y.shape[-2:] != conv.shape[-2:]
    return barrier(conv).reshape(y.shape) if rearranged else None


@rules(Kind.REDUCTION)
def keep_padding_from_reduction(y: Tensor) -> Tensor | None:
    """A reduction straight after a Pad gives noise or crashes."""
    x = y.inputs[0]
    return y.with_inputs(barrier(x)) if x.op == "Pad" and x.is_float else None


@rules("Pad")
def append_channels(padded: Tensor) -> Tensor | None:
    """Most ops read noise from channels that a Pad adds to a partly filled block."""
    x, (*others, (before, after)) = padded.inputs[0], padded.params["pad_amount"]
    if not (x.is_float and after and x.shape[-1] % CHANNEL_BLOCK):
        return None
    fill = padded.params["pad_constant_value"]
    x = fn.pad(x, [*others, (0, 0)], fill)
    return fn.concat([fn.full(x, (*x.shape[:-1], before), fill), x, fn.full(x, (*x.shape[:-1], after), fill)], -1)


@rules("Mul")
def keep_outer_product_apart(product: Tensor) -> Tensor | None:
    """Two operands that were of one shape before a Reshape are multiplied in that shape, without broadcasting."""
    a, b = product.inputs
    if product.is_float and a.op == b.op == "Reshape" and a.size == b.size < product.size:
        return product.with_inputs(barrier(a), b)
    return None


@rules("Mul")
def repeat_short_factor(product: Tensor) -> Tensor | None:
    """Ahead of some ops, a factor with under 8 channels for each one-row image is read from the first image only."""
    if not (product.is_float and product.rank == 4 and product.shape[1] == 1 and 1 < product.shape[3] < 8):
        return None
    batch, _, width, channels = product.shape
    if batch == 1 or width == 1 or all(x.shape != (batch, 1, 1, channels) for x in product.inputs):
        return None
    return product.with_inputs(*(fn.broadcast_to(x, product.shape) for x in product.inputs))
