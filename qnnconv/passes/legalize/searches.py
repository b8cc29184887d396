"""Searches in rows so long that the HTP's 16-bit places wrap."""

from qnnconv.errors import Refusal
from qnnconv.graph import Tensor
from qnnconv.graph import functions as fn
from qnnconv.graph.rewrite import Rules

MAX_SEARCHED_ROW, SEARCHED_BLOCK = 2**15, 2**10
MAX_SORTED_ROW = 2**16 - 1

rules = Rules()


@rules("ArgMax", "ArgMin")
def search_long_rows_in_blocks(y: Tensor) -> Tensor | None:
    """In a longer row of floats the HTP does not find the first among equal values."""
    x, last = y.inputs[0], y.rank - 1
    length = x.shape[y.params["axis"]]
    if not x.is_float or length <= MAX_SEARCHED_ROW or y.params["axis"] != last:
        return None
    filler = fn.take(x, [length - 1] * (-length % SEARCHED_BLOCK), last)
    blocks = fn.concat([x, filler], last).reshape((y.size, -1, SEARCHED_BLOCK))
    best = fn.reduce(y.op.replace("Arg", "Reduce"), blocks, [2]).apply(y.op, axis=1)
    within = blocks.apply(y.op, axis=2).apply("GatherElements", best, axis=1)
    return (best * SEARCHED_BLOCK + within).reshape(y.shape)


@rules("TopK")
def take_the_top_of_each_part(y: Tensor) -> Tensor | None:
    x, k, last = y.inputs[0], y.params["k"], y.rank - 1
    if not x.is_float or x.shape[last] <= MAX_SORTED_ROW:
        return None
    if 2 * k > MAX_SORTED_ROW:
        raise Refusal(f"of a row this long the HTP can take at most {MAX_SORTED_ROW // 2:,} values")
    starts = range(0, x.shape[last], MAX_SORTED_ROW)
    parts = [fn.slice_axis(x, last, start, start + MAX_SORTED_ROW) for start in starts]
    found = fn.concat([p.apply("TopK", k=min(k, p.shape[last])) + start for p, start in zip(parts, starts)], last)
    best = x.apply("GatherElements", found, axis=last).apply("TopK", k=k)
    return found.apply("GatherElements", best, axis=last)
