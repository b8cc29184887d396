"""Neighbouring ops that the SDK's compiler joins into something wrong."""

import numpy as np

from qnnconv.graph import Kind, Tensor
from qnnconv.graph import functions as fn
from qnnconv.graph.errata import SEEN_ONCE, Errata, Seen, barrier

FOLDED_ROWS = 8  # the compiler folds an image of one row into this many

erratum = Errata("Neighboring ops")


@erratum("Conv2d", "Conv3d")
def separate_wide_padding(conv: Tensor) -> Tensor | None:
    """Conv(x, pads) -> Conv(barrier(Pad(x))). Leading padding as wide as the window, even an earlier Pad's, gives
    noise or crashes. So does padding of over an eighth of a one-row image."""
    x, w, bias = conv.inputs
    pads = conv.params["pad_amount"]
    parts = x.inputs if x.op == "Concat" and x.params["axis"] == x.rank - 1 else [x]
    earlier = [part.params["pad_amount"][1:-1] for part in parts if part.op == "Pad"]
    totals = np.add(pads, np.max(earlier, 0) if earlier else 0)
    reaches = np.multiply(np.subtract(w.shape[:-2], 1), conv.params["dilation"])
    misses_image = ((reaches > 0) & (reaches < totals[:, 0])).any()
    height, width = (x.inputs[0] if x.op == "Pad" else x).shape[-3:-1]
    folded = height == 1 and width % FOLDED_ROWS == 0 and totals[-1].all()
    if not (misses_image or (folded and totals[-1].max() > width // FOLDED_ROWS)):
        return None
    return conv.with_inputs(barrier(fn.pad(x, [(0, 0), *pads, (0, 0)])), w, bias, pad_amount=((0, 0),) * len(pads))


@erratum("Conv2d", "Conv3d", "PoolAvg2d")
def separate_slice(y: Tensor) -> Tensor | None:
    """f(Slice(x)) -> f(barrier(Slice(x))). An unpadded Conv or average pool misreads an image whose first rows or
    columns were sliced off."""
    x, *weights = y.inputs
    if x.op != "Slice" or not any(start for start, _, _ in x.params["ranges"][1:-1]):
        return None
    window = weights[0].shape if weights else y.params["filter_size"]
    unpadded = any(taps > 1 and not before for taps, (before, _) in zip(window, y.params["pad_amount"]))
    return y.with_inputs(barrier(x), *weights) if unpadded else None


@erratum("Pad", seen=SEEN_ONCE)
def separate_slice_from_pad(y: Tensor) -> Tensor | None:
    """Pad(Slice(x)) -> Pad(barrier(Slice(x))). A Slice and a Pad of the same axis are joined into something else."""
    x = y.inputs[0]
    if x.op != "Slice" or not x.is_float:
        return None
    both = any(any(pads) and old != new for pads, old, new in zip(y.params["pad_amount"], x.inputs[0].shape, x.shape))
    return y.with_inputs(barrier(x)) if both else None


@erratum("Conv2d", "Conv3d", "PoolMax2d", "PoolAvg2d", "Pad", Kind.REDUCTION)
def separate_pad(y: Tensor) -> Tensor | None:
    """f(Pad(x)) -> f(barrier(Pad(x))). A reduction straight after a Pad gives noise or crashes. A Pad is also merged
    with the next op's own padding, which is only right if both fill with zeros."""
    x, *weights = y.inputs
    if x.op != "Pad" or not x.is_float:
        return None
    unlike = y.op == "PoolMax2d" or any(each.params.get("pad_constant_value") for each in (x, y))
    wrong = y.is_a(Kind.REDUCTION) or (unlike and any(map(any, y.params["pad_amount"])))
    return y.with_inputs(barrier(x), *weights) if wrong else None


@erratum(Kind.ELEMENTWISE, seen=Seen(("2.53",)))
def separate_two_pads(y: Tensor) -> Tensor | None:
    """f(Pad(a), Pad(b)) -> f(barrier(Pad(a)), barrier(Pad(b))). Two images that are padded to start at the same place
    within a tile are combined wrongly."""
    padded = [x for x in y.inputs if x.op == "Pad" and x.is_float and any(a for a, _ in x.params["pad_amount"])]
    is_barrier = y.op == "Max" and y.inputs[0] is y.inputs[1]
    if len(padded) < 2 or is_barrier:
        return None
    return y.with_inputs(*(barrier(x) if x in padded else x for x in y.inputs))


@erratum("Reshape")
def separate_conv_from_reshape(y: Tensor) -> Tensor | None:
    """Reshape(Conv(x)) -> Reshape(barrier(Conv(x))). A padded Conv over one row or column is computed in the shape
    that its result is then given."""
    conv = y.inputs[0]
    if conv.op != "Conv2d" or 1 not in conv.shape[1:3] or not any(map(any, conv.params["pad_amount"])):
        return None
    rearranged = y.shape[-1:] == conv.shape[-1:] and y.shape[-2:] != conv.shape[-2:]
    return barrier(conv).reshape(y.shape) if rearranged else None


@erratum("Mul")
def separate_outer_product(y: Tensor) -> Tensor | None:
    """Reshape(a) * Reshape(b) -> barrier(Reshape(a)) * Reshape(b). Floats or integers that had one shape before
    their Reshapes are multiplied in that shape, without broadcasting."""
    a, b = y.inputs
    return y.with_inputs(barrier(a), b) if a.op == b.op == "Reshape" and a.size == b.size < y.size else None


@erratum("Reshape")
def split_rank_5_reshape(y: Tensor) -> Tensor | None:
    """Reshape(x) -> Reshape(barrier(Reshape(x))). [a, b, c, d, 1] to [a, b, c·d, 1] does not compile in one step."""
    x = y.inputs[0]
    if x.rank != 5 or x.op in ("Input", "Reshape") or 1 in x.shape[2:4]:
        return None
    if y.shape != (*x.shape[:2], x.shape[2] * x.shape[3], 1):
        return None
    return barrier(x.reshape(x.shape[:4])).cast(y.dtype).reshape(y.shape)
