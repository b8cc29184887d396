"""Splitting multi-head attention into single heads. Those are runs of channels, so only the keys need transposing."""

import math

from qnnconv.graph import Kind, Tensor
from qnnconv.graph import functions as fn
from qnnconv.graph.attention import attention_before
from qnnconv.graph.ops.definition import resized
from qnnconv.graph.rewrite import Rules
from qnnconv.passes.canonicalize.movement import transposed
from qnnconv.passes.optimize.layout import kept_axes, slice_before_reshape

MAX_HEADS = 64  # each head is a copy of the ops, so this bounds the growth of the graph
MIN_QUERIES = 16  # as MIN_ROWS in tokens.py: fewer are not folded into an image
MAX_BATCH, MIN_BATCHED_QUERIES = 8, 65  # many small windows are faster with their heads together
MAX_CUT_DEPTH = 16  # ops between a MatMul and the projection that feeds it

rules = Rules()


@rules("MatMul")
def split_heads(attended: Tensor) -> Tensor | None:
    """MatMul(Softmax(q @ k), v) over all heads -> Concat of the same for each head."""
    if attended.rank < 3 or attended.inputs[1].rank != attended.rank or attention_before(attended) is None:
        return None
    if any(reader.op == "Pad" for reader in attended.inputs[0].readers):  # relative attention would be computed twice
        return None
    *leading, queries, depth = attended.shape
    long = [axis for axis, size in enumerate(leading) if size > 1]
    if not long or (count := leading[long[-1]]) > MAX_HEADS or queries < MIN_QUERIES:
        return None
    cutter, batch = HeadCutter(), math.prod(leading) // count
    if batch > 1 and (batch > MAX_BATCH or queries < MIN_BATCHED_QUERIES):
        return None
    heads = [cutter.cut(attended, long[-1], head).reshape((1, batch, queries, depth)) for head in range(count)]
    return fn.concat(heads, 3).reshape((batch, queries, count, depth)).transpose((0, 2, 1, 3)).reshape(attended.shape)


class HeadCutter:
    """Takes one index along an axis, as early in the graph as the ops on the way allow."""

    def __init__(self) -> None:
        self._done: dict[tuple[Tensor, int, int], Tensor] = {}

    def cut(self, x: Tensor, axis: int, index: int, reach: int = MAX_CUT_DEPTH) -> Tensor:
        if x.shape[axis] == 1:  # broadcast over the heads
            return x
        if (key := (x, axis, index)) not in self._done:
            early = self._cut_inputs(x, axis, index, reach - 1) if reach and x.inputs else None
            self._done[key] = fn.slice_axis(x, axis, index, index + 1) if early is None else early
        return self._done[key]

    def _cut_inputs(self, x: Tensor, axis: int, index: int, reach: int) -> Tensor | None:
        source = x.inputs[0]
        shape = resized(x.shape, axis, 1)
        match x.op:
            case "Transpose":
                return transposed(self.cut(source, x.params["perm"][axis], index, reach), x.params["perm"])
            case "Reshape":
                part = self._cut_reshaped(x, axis, index, reach)
                return None if part is None else part.reshape(shape)
            case "Tile" if source.shape[axis] in (1, x.shape[axis]):
                only_broadcasts = all(1 in pair for pair in zip(source.shape, x.params["multiples"]))
                return fn.broadcast_to(self.cut(source, axis, index, reach), shape) if only_broadcasts else None
            case "Slice" if x.params["ranges"][axis] == (0, source.shape[axis], 1):
                ranges = [range(1) if at == axis else range(*span) for at, span in enumerate(x.params["ranges"])]
                return fn.sliced(self.cut(source, axis, index, reach), ranges)
            case "MatMul" if axis < x.rank - 2 and x.inputs[1].rank == x.rank:
                pass
            case "Concat" if x.params["axis"] != axis:
                pass
            case _ if x.is_a(Kind.ROWWISE) and axis < x.rank - 1:
                return x.with_inputs(self.cut(source, axis, index, reach), *x.inputs[1:])
            case _ if not x.is_a(Kind.ELEMENTWISE) or not x.is_float:
                return None
        return x.with_inputs(*(self.cut(each, axis, index, reach) for each in x.inputs))

    def _cut_reshaped(self, x: Tensor, axis: int, index: int, reach: int) -> Tensor | None:
        source = x.inputs[0]
        if (at := kept_axes(x.shape, source.shape).get(axis)) is not None:
            return self.cut(source, at, index, reach)
        # Grouped-query attention joins [key heads, repeats] into one axis.
        for at in range(source.rank - 1):
            shared, repeats = source.shape[at : at + 2]
            if shared * repeats == x.shape[axis] and math.prod(source.shape[:at]) == math.prod(x.shape[:axis]):
                return self.cut(self.cut(source, at + 1, index % repeats, reach), at, index // repeats, reach)
        wanted = [range(index, index + 1) if at == axis else range(size) for at, size in enumerate(x.shape)]
        ranges = slice_before_reshape(x, wanted)
        return None if ranges is None else fn.sliced(source, ranges)
