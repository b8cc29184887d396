"""Forms that are faster than the plain ones, in integers only."""

from qnnconv.graph import Tensor, Trait
from qnnconv.graph import functions as fn
from qnnconv.graph.encoding import Encoding, requantize
from qnnconv.graph.rewrite import Rules
from qnnconv.passes.canonicalize.qdq_integers import known_encoding

MIN_SHARERS = 4  # readers of a mask

rules = Rules()


@rules("Add")
def repeat_shared_mask(y: Tensor) -> Tensor | None:
    """x + row -> x + Tile(row). Repeating a mask is most of the work of adding it, and all heads can share that."""
    for at, row in enumerate(y.inputs):
        is_row = 1 < row.size < y.size and row.size == row.shape[-1]
        if is_row and not row.is_constant and known_encoding(row):
            shared = len(row.readers) >= MIN_SHARERS or any(reader.op == "Tile" for reader in row.readers)
            return y.inputs[1 - at] + fn.broadcast_to(row, y.shape) if shared else None
    return None


@rules("FakeQuantize")
def scale_and_shift_by_convolving(y: Tensor) -> Tensor | None:
    """x * factors + offsets -> a depthwise 1×1 Conv. With one weight a channel, 8 bits hold the factors exactly."""
    clip = y.inputs[0] if y.inputs[0].op in ("Relu", "Clip") and y.inputs[0].has_one_reader else None
    match (y if clip is None else clip).inputs[0]:
        case Tensor("Add", [Tensor("Mul", [x, factor]) as product, offset]) as total if known_encoding(x):
            if not (total.has_one_reader and product.has_one_reader and x.rank == 4 and x.shape == y.shape):
                return None
        case _:
            return None
    if not all(each.is_constant and each.size == each.shape[-1] for each in (factor, offset)):
        return None
    channels = x.shape[-1]
    w, bias = (fn.broadcast_to(each, (1, 1, 1, channels)) for each in (factor, offset))
    exact = requantize(w, Encoding.symmetric(abs(w.value), 8))
    result = fn.conv(x, exact, bias.reshape((channels,)), group=channels)
    return y.with_inputs(result if clip is None else clip.with_inputs(result))


@rules("FakeQuantize")
def quantize_before_scaling(y: Tensor) -> Tensor | None:
    """FakeQuantize(x * c) -> FakeQuantize(FakeQuantize(x) * c), so that the op before runs in integers too."""
    match y.inputs[0]:
        case Tensor("Mul", [x, factor]) as product if (number := factor.scalar or 0) > 0 and product.has_one_reader:
            if x.has_one_reader and x.shape == y.shape and x.op != "Cast" and known_encoding(x) is None:
                return y.with_inputs(x.apply("FakeQuantize", encoding=y.params["encoding"].scaled(1 / number)) * factor)
    return None


@rules("Gather")
def gather_bytes_from_a_matrix(rows: Tensor) -> Tensor | None:
    """Gather(table) -> Reshape(Gather(the table as a matrix)). The HTP copies a table of bytes in any other shape."""
    (table, indices), end = rows.inputs, rows
    while end.has_one_reader and (end is rows or end.is_a(Trait.VIEW)):
        end = next(iter(end.readers))
    encoding = known_encoding(table) or (end.params["encoding"] if end.op == "FakeQuantize" else None)
    if not (table.is_constant and table.rank > 2 and rows.params["axis"] == 0 and encoding and encoding.bits <= 8):
        return None
    return rows.with_inputs(table.reshape((table.shape[0], -1)), indices).reshape(rows.shape)
