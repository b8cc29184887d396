"""Linear layers as 1×1 convolutions, which the HTP runs fastest and fuses activations into."""

from qnnconv.graph import Tensor
from qnnconv.graph import functions as fn
from qnnconv.graph.rewrite import Rules
from qnnconv.passes.canonicalize.movement import as_one_transpose, spans

rules = Rules()
splits = Rules()


@rules("MatMul")
def linear_as_conv(matmul: Tensor) -> Tensor | None:
    """MatMul(x, constant) -> Conv1x1(x, constant)."""
    x, w = matmul.inputs
    if not (matmul.is_float and w.is_constant and w.size == w.shape[-1] * w.shape[-2]):
        return None
    w = w.reshape((1, 1, *w.shape[-2:]))
    w = w.transpose((0, 1, 3, 2)) if matmul.params.get("transpose_in1") else w
    is_image = x.rank == 4 and min(x.shape[1:3]) > 1
    return fn.conv(x if is_image else x.reshape((1, 1, -1, x.shape[-1])), w).reshape(matmul.shape)


@rules("MatMul")
def transpose_product_with_weights(matmul: Tensor) -> Tensor | None:
    """MatMul(constant, Transpose(x)) -> Transpose(MatMul(x, Transpose(constant))), which is then a linear layer."""
    w, moved = matmul.inputs
    moved = moved if (one := as_one_transpose(moved)) is None else one
    swap = (*range(moved.rank - 2), moved.rank - 1, moved.rank - 2)
    is_matrix = matmul.is_float and w.is_constant and w.size == w.shape[-1] * w.shape[-2] and w.rank <= moved.rank
    if not is_matrix or moved.params.get("perm") != swap or matmul.params.get("transpose_in1"):
        return None
    return fn.matmul(moved.inputs[0], w.reshape(w.shape[-2:]).transpose((1, 0))).transpose(swap)


@splits("Slice")
def split_merged_projection(piece: Tensor) -> Tensor | None:
    """Slice(Conv(x, w)) -> Conv(x, Slice(w)), as for a merged QKV projection. Scales can then fold into each part."""
    conv = piece.inputs[0]
    if conv.op != "Conv2d" or conv.params["group"] != 1 or not conv.inputs[1].is_constant:
        return None
    parts = list(conv.readers)
    if any(part.op != "Slice" or part.shape[:3] != conv.shape[:3] for part in parts):
        return None
    if sum(part.shape[3] for part in parts) > conv.shape[3] or spans(piece)[:3] != [range(n) for n in conv.shape[:3]]:
        return None
    x, w, bias = conv.inputs
    channels = spans(piece)[3]
    return conv.with_inputs(x, fn.sliced(w, [*map(range, w.shape[:3]), channels]), fn.sliced(bias, [channels]))
