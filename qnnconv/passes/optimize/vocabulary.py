"""The two ends of a language model: large tables looked up by token, and layers as wide as a vocabulary."""

from qnnconv.graph import Graph, Tensor
from qnnconv.graph import functions as fn
from qnnconv.graph.rewrite import Rules, rewrite
from qnnconv.passes.optimize.convolutions import is_pointwise
from qnnconv.passes.plan import Choices

VECTOR = 64  # fp16 values in one of the HTP's vectors
LARGE_TABLE = 2**18  # elements

rules = Rules()


@rules("Gather")
def gather_whole_vectors(rows: Tensor) -> Tensor | None:
    """Gather(table [n, d]) -> Gather(table [n, 1, d / 64, 64]). The HTP then fetches only the rows that it needs."""
    table, indices = rows.inputs
    if not (table.is_constant and table.is_float and table.rank == 2 and rows.params["axis"] == 0):
        return None
    count, depth = table.shape
    if table.size < LARGE_TABLE or depth % VECTOR or depth == VECTOR:  # rows of one vector are misread further on
        return None
    return fn.take(table.reshape((count, 1, -1, VECTOR)), indices.reshape((indices.size,)), 0).reshape(rows.shape)


def split_wide_products(graph: Graph, choices: Choices) -> None:
    widest = choices.widest_output
    split = Rules()

    @split("Conv2d")
    def split_wide_product(conv: Tensor) -> Tensor | None:
        """Conv1x1(x, w) -> Concat of its parts, so that weights stream in while earlier parts are written out."""
        x, w, bias = conv.inputs
        if not is_pointwise(conv) or conv.shape[3] <= 8 * widest:
            return None
        pieces = [(start, start + widest) for start in range(0, conv.shape[3], widest)]
        return fn.concat([fn.conv(x, fn.slice_axis(w, 3, *at), fn.slice_axis(bias, 0, *at)) for at in pieces], 3)

    rewrite(graph, split, once=True)
