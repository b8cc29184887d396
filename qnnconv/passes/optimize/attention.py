"""Attention one head at a time. Heads are then runs of channels, and only the keys need transposing."""

import math

from qnnconv.graph import Tensor
from qnnconv.graph import functions as fn
from qnnconv.graph.attention import attention_before
from qnnconv.graph.ops import OPS, Kind
from qnnconv.graph.rewrite import Rules
from qnnconv.passes.canonicalize.movement import transposed
from qnnconv.passes.optimize.layout import kept_axes, slice_before_reshape

MAX_HEADS = 64
MIN_QUERIES = 16
MAX_CUT_DEPTH = 16  # ops between a product and the projection that feeds it

rules = Rules()


@rules("MatMul")
def split_heads(mixed: Tensor) -> Tensor | None:
    """MatMul(Softmax(q @ k), v) over all heads -> Concat of the same for each head."""
    if mixed.rank < 3 or mixed.inputs[1].rank != mixed.rank or attention_before(mixed) is None:
        return None
    *leading, queries, depth = mixed.shape
    count = math.prod(leading)
    if not 1 < count <= MAX_HEADS or sum(size > 1 for size in leading) > 1 or queries < MIN_QUERIES:
        return None
    axis, cutter = leading.index(count), HeadCutter()
    heads = [cutter.cut(mixed, axis, head, MAX_CUT_DEPTH).reshape((1, 1, queries, depth)) for head in range(count)]
    return fn.concat(heads, 3).reshape((1, queries, count, depth)).transpose((0, 2, 1, 3)).reshape(mixed.shape)


class HeadCutter:
    """Takes one index along an axis, as early in the graph as the ops on the way allow."""

    def __init__(self) -> None:
        self._done: dict[tuple[Tensor, int, int], Tensor] = {}

    def cut(self, x: Tensor, axis: int, index: int, reach: int) -> Tensor:
        if x.shape[axis] == 1:  # broadcast over the heads
            return x
        if (key := (x, axis, index)) not in self._done:
            early = self._cut_inputs(x, axis, index, reach - 1) if reach and x.inputs else None
            self._done[key] = fn.slice_axis(x, axis, index, index + 1) if early is None else early
        return self._done[key]

    def _cut_inputs(self, x: Tensor, axis: int, index: int, reach: int) -> Tensor | None:
        source, kind = x.inputs[0], OPS[x.op].kind
        shape = (*x.shape[:axis], 1, *x.shape[axis + 1 :])
        match x.op:
            case "Transpose":
                return transposed(self.cut(source, x.params["perm"][axis], index, reach), x.params["perm"])
            case "Reshape":
                part = self._cut_reshaped(x, axis, index, reach)
                return None if part is None else part.reshape(shape)
            case "Tile" if source.shape[axis] in (1, x.shape[axis]):
                return fn.broadcast_to(self.cut(source, axis, index, reach), shape) if _only_broadcasts(x) else None
            case "Slice" if x.params["ranges"][axis] == (0, source.shape[axis], 1):
                ranges = [range(1) if at == axis else range(*span) for at, span in enumerate(x.params["ranges"])]
                return fn.sliced(self.cut(source, axis, index, reach), ranges)
            case "MatMul" if axis < x.rank - 2 and x.inputs[1].rank == x.rank:
                pass
            case "Concat" if x.params["axis"] != axis:
                pass
            case _ if kind is Kind.ROWWISE and axis < x.rank - 1:
                return x.with_inputs(self.cut(source, axis, index, reach), *x.inputs[1:])
            case _ if kind is not Kind.ELEMENTWISE or not x.is_float:
                return None
        return x.with_inputs(*(self.cut(each, axis, index, reach) for each in x.inputs))

    def _cut_reshaped(self, x: Tensor, axis: int, index: int, reach: int) -> Tensor | None:
        source = x.inputs[0]
        if (at := kept_axes(x.shape, source.shape).get(axis)) is not None:
            return self.cut(source, at, index, reach)
        # Grouped heads: [shared heads, repeats] joined into one axis.
        for at in range(source.rank - 1):
            shared, repeats = source.shape[at : at + 2]
            if shared * repeats == x.shape[axis] and math.prod(source.shape[:at]) == math.prod(x.shape[:axis]):
                return self.cut(self.cut(source, at + 1, index % repeats, reach), at, index // repeats, reach)
        wanted = [range(index, index + 1) if at == axis else range(size) for at, size in enumerate(x.shape)]
        ranges = slice_before_reshape(x, wanted)
        return None if ranges is None else fn.sliced(source, ranges)


def _only_broadcasts(tile: Tensor) -> bool:
    return all(size == 1 or count == 1 for size, count in zip(tile.inputs[0].shape, tile.params["multiples"]))
