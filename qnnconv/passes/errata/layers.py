"""Convolutions, pools, matrix products and norms that the SDK miscomputes or rejects."""

from qnnconv.graph import Tensor
from qnnconv.graph import functions as fn
from qnnconv.graph.convolutions import dilated, is_depthwise
from qnnconv.graph.errata import SEEN_ONCE, Errata

TILE_HEIGHT = 8  # rows in one of the HTP's tiles

erratum = Errata("Layers")
erratum.declare(
    average_by_convolving="""AveragePool -> a depthwise Conv. Except for 2×2 in steps of 2 and padded 3×3 in steps of 1,
    over more than one row, PoolAvg2d gives noise, crashes or is far slower.""",
    fall_back_to_level_3="""Optimization level 1 -> level 3. At level 1, tensors with a batch axis and some convolutions
    give noise, so it is used only for the ops of transformers.""",
)


@erratum("Conv2d", seen=SEEN_ONCE)
def drop_rows_of_padding(conv: Tensor) -> Tensor | None:
    """Conv(x, w) -> Conv(x, the row of w that meets x). A tall window over an image of one row is miscomputed."""
    x, w, bias = conv.inputs
    (above, _), sides = conv.params["pad_amount"]
    tap, between_taps = divmod(above, conv.params["dilation"][0])
    if not x.shape[1] == conv.shape[1] == 1 < w.shape[0] or between_taps or tap >= w.shape[0]:
        return None
    return conv.with_inputs(x, fn.slice_axis(w, 0, tap, tap + 1), bias, pad_amount=((0, 0), sides))


@erratum("Conv2d")
def add_a_tap_of_zeros(conv: Tensor) -> Tensor | None:
    """Conv(x, w) -> Conv(x, Pad(w)). Depthwise 3×3 in steps of 4 is miscomputed, and on 2.53 any 9×9 in steps of 2."""
    x, w, bias = conv.inputs
    geometry = (*w.shape[:2], *conv.params["stride"], *conv.params["dilation"])
    if geometry != (9, 9, 2, 2, 1, 1) and not (is_depthwise(conv) and geometry == (3, 3, 4, 4, 1, 1)):
        return None
    pads = tuple((before, after + 1) for before, after in conv.params["pad_amount"])
    return conv.with_inputs(x, fn.pad(w, [(0, 1), (0, 1), (0, 0), (0, 0)]), bias, pad_amount=pads)


@erratum("Conv2d")
def write_out_dilation(conv: Tensor) -> Tensor | None:
    """Conv(x, w) -> Conv(x, w with zeros). A depthwise Conv of 9 or more taps at dilation 2 is miscomputed."""
    x, w, bias = conv.inputs
    if is_depthwise(conv) and any(gap == 2 and taps >= 9 for taps, gap in zip(w.shape, conv.params["dilation"])):
        return conv.with_inputs(x, dilated(w, conv.params["dilation"]), bias, dilation=(1, 1))
    return None


@erratum("Conv2d", "PoolMax2d")
def stride_by_slicing(y: Tensor) -> Tensor | None:
    """f(x, stride) -> Slice(f(x)). A strided depthwise Conv is miscomputed if it is 1×1, or 9×9 and larger in steps of
    2 over a batch, and is rejected if it is dilated. MaxPool in steps of 2 is miscomputed with over 5 taps, or with
    even taps after odd padding."""
    stride = y.params["stride"]
    if y.op == "PoolMax2d":
        axes = zip(y.params["filter_size"], stride, y.params["pad_amount"])
        wrong = any(step == 2 and (taps > 5 or (taps % 2 == 0 and before % 2)) for taps, step, (before, _) in axes)
    else:
        window = y.inputs[1].shape[:2]
        miscomputed = window == (1, 1) or (y.shape[0] > 1 and 2 in stride and min(window) > 8)
        wrong = is_depthwise(y) and max(stride) > 1 and (miscomputed or max(y.params["dilation"]) > 1)
    if not wrong:
        return None
    dense = y.with_inputs(*y.inputs, stride=(1, 1))
    return fn.sliced(dense, [range(0, size, step) for size, step in zip(dense.shape, (1, *stride, 1))])


@erratum("MatMul")
def share_matrices_over_the_batch(y: Tensor) -> Tensor | None:
    """Reshape(a) @ b -> the same with one batch axis, or with b tiled. At some sizes, a reshaped [n, h, rows, k]
    times [1, h, k, columns] or a matrix is not broadcast along n."""
    a, b = y.inputs
    if a.op != "Reshape" or a.rank != 4 or a.shape[0] == 1 or (b.rank == 4 and b.shape[0] > 1):
        return None
    if b.size == b.shape[-2] * b.shape[-1]:
        return y.with_inputs(a.reshape((1, -1, *a.shape[2:])), b).reshape(y.shape)
    return y.with_inputs(a, fn.broadcast_to(b, (*a.shape[:2], 1, 1)))


@erratum("RmsNorm")
def add_rms_bias_separately(norm: Tensor) -> Tensor | None:
    """RmsNorm(x, gain, bias) -> RmsNorm(x, gain, 0) + bias. RmsNorm takes a bias, and does not add it."""
    x, gain, bias = norm.inputs
    if bias.is_constant and not bias.value.any():
        return None
    return norm.with_inputs(x, gain, fn.full(bias, bias.shape, 0)) + bias


@erratum("RmsNorm")
def give_rms_norm_whole_tiles(norm: Tensor) -> Tensor | None:
    """RmsNorm(x) -> Reshape(RmsNorm(Reshape(x))). RmsNorm leaves rows unwritten unless its height is 1 or 8."""
    x, *vectors = norm.inputs
    if x.rank < 3 or x.shape[-3] in (1, TILE_HEIGHT):
        return None
    height, width, channels = x.shape[-3:]
    if height % TILE_HEIGHT == 0:
        rows = x.reshape((-1, TILE_HEIGHT, width, channels))
    else:
        rows = x.reshape((1, 1 if x.size // channels % TILE_HEIGHT else TILE_HEIGHT, -1, channels))
    return norm.with_inputs(rows, *vectors).reshape(x.shape)
