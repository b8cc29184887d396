"""Finding the largest and the smallest values."""

import functools
import math

import numpy as np

from op_builders.scatter import scatter_elements
from qnnconv.frontend.builder import OpBuilder, register
from qnnconv.graph import Tensor
from qnnconv.graph import functions as fn
from qnnconv.graph.errata import avoids
from qnnconv.graph.integers import EXACT_IN_FLOAT32, INT32_MIN
from qnnconv.graph.types import FLOAT16, FP16_MAX, INT32, INT64

MAX_SORT = 2**12  # values that are compared in all pairs
MAX_SEARCHES = 8  # so many ArgMax ops cost less than one TopK
MIN_NARROWED = 2**10  # values in a row
BLOCK = 128


@register("ArgMax", "ArgMin")
class ArgExtremeBuilder(OpBuilder):
    def build(self, x: Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Tensor:
        axis = fn.axis_of(x, axis)
        if select_last_index:
            found = x.shape[axis] - 1 - fn.flip(x, axis).apply(self.node.op_type, axis=axis)
        else:
            found = x.apply(self.node.op_type, axis=axis)
        return (found if keepdims else fn.squeeze(found, [axis])).cast(INT64)


@register("TopK")
class TopKBuilder(OpBuilder):
    """K must be constant. Above 4,096, equal values may come in any order."""

    def build(
        self, x: Tensor, k: Tensor | int, *, axis: int = -1, largest: int = 1, sorted: int = 1
    ) -> tuple[Tensor, ...]:
        (count,) = self.ints(k, "k") if isinstance(k, Tensor) else (k,)
        moved = fn.move_axis(x, axis, -1)
        self.require(0 <= count <= moved.shape[-1], f"it cannot take {count} of {moved.shape[-1]} values")
        rows = moved.reshape((math.prod(moved.shape[:-1]), moved.shape[-1]))
        keys = rows if rows.is_float or rows.is_constant else rows.cast(INT32)
        keys = keys if largest else -keys if keys.is_float else -1 - keys.cast(INT64)
        places = _top(keys, count)
        sorts = keys.is_float and count > MAX_SEARCHES  # the values alone do not depend on the order of equals
        values = _pick(rows, _sorted_top(keys, count) if sorts and 2 * count < rows.shape[1] else places)
        return tuple(
            fn.move_axis(y.reshape((*moved.shape[:-1], count)), -1, axis) for y in (values, places.cast(INT64))
        )


def _pick(rows: Tensor, places: Tensor) -> Tensor:
    return rows.apply("GatherElements", places, axis=1)


def _top(x: Tensor, k: int) -> Tensor:
    """The places of each row's k largest values. Equals come earliest first, which the HTP's TopK does not keep to."""
    length = x.shape[1]
    if x.is_constant or not 0 < k <= MAX_SORT or not avoids(x.graph, "order_ties"):
        return x.apply("TopK", k=k)
    if k <= MAX_SEARCHES:
        return _one_by_one(x, k)
    if length <= min(2 * k, MAX_SORT):
        return fn.slice_axis(_in_order(x, x.graph.constant([np.arange(length)], INT32)), 1, 0, k)
    places = _sorted_top(x, k)
    if not x.is_float:  # integers are compared in float32, which does hold their distances from the kth
        reach = EXACT_IN_FLOAT32 // 2
        places = fn.clip(x - _pick(x, fn.slice_axis(places, 1, -1, None)), -reach, reach).apply("TopK", k=k)
    values = _pick(x, places)
    least = fn.slice_axis(values, 1, -1, None)
    above = values > least
    turns = (np.arange(k) - fn.reduce("ReduceSum", above.cast(INT32), [1])).apply("Max", 0)
    return _in_order(values, fn.where(above, places, _find_marks(x.apply("Equal", least), turns)))


def _sorted_top(x: Tensor, k: int) -> Tensor:
    """As `_top`, with equals in any order. The HTP sorts the whole row, so a long one is first narrowed down.

    The k largest values lie within the k groups that have the largest maxima.
    """
    length = x.shape[1]
    sizes = [size for size in range(2, math.isqrt(length // k) + 2) if length % size == 0]
    size = min(sizes, key=lambda size: length // size + k * size, default=1)
    if not x.is_float or length < MIN_NARROWED or 3 * (length // size + k * size) > 2 * length:
        return x.apply("TopK", k=k)
    groups = functools.reduce(lambda a, b: a.apply("Max", b), fn.split(x, 1, [length // size] * size))
    firsts = groups.apply("TopK", k=k)
    candidates = fn.concat([firsts + start for start in range(0, length, length // size)], 1)
    return _pick(candidates, _pick(x, candidates).apply("TopK", k=k))


def _one_by_one(x: Tensor, k: int) -> Tensor:
    """By one ArgMax for each place. Each value that is found is replaced by one below all others."""
    taken, lowest = (-FP16_MAX, 32 - FP16_MAX) if x.is_float else (INT32_MIN, INT32_MIN + 1)
    x, places = x.apply("Max", lowest), list[Tensor]()
    for _ in range(k):
        places.append(x.apply("ArgMax", axis=1))
        x = fn.where(places[-1].apply("Equal", np.arange(x.shape[1])), taken, x)
    return fn.concat(places, 1)


def _in_order(values: Tensor, places: Tensor) -> Tensor:
    """A rank sort of the places: by falling value, and among equal values by rising place."""
    other, own = fn.unsqueeze(values, [1]), fn.unsqueeze(values, [2])
    ranks = _count((other > own) | ((other >= own) & (fn.unsqueeze(places, [1]) < fn.unsqueeze(places, [2]))))
    places = fn.broadcast_to(places, values.shape)
    return scatter_elements(ranks, ranks, places, 1)


def _find_marks(marks: Tensor, turns: Tensor) -> Tensor:
    """In each row, where the mark is that has `turns` marks before it: first its block, then its place in that."""
    count, length = marks.shape
    blocks = fn.pad_axis(marks.cast(INT32), 1, 0, -length % BLOCK).reshape((count, -1, BLOCK))
    sizes = fn.reduce("ReduceSum", blocks, [2], keep=False)
    ends = sizes.apply("CumSum", axis=1)
    block = _count(fn.unsqueeze(ends, [1]) <= fn.unsqueeze(turns, [2]))
    chosen = fn.take(blocks.cast(FLOAT16).reshape((-1, BLOCK)), block + np.arange(count)[:, None] * sizes.shape[1], 0)
    remaining = (turns - _pick(ends - sizes, block)).cast(FLOAT16)
    return block * BLOCK + _count(chosen.apply("CumSum", axis=2) < fn.unsqueeze(remaining + 0.5, [2]))


def _count(flags: Tensor) -> Tensor:
    return fn.reduce("ReduceSum", flags.cast(INT32), [-1], keep=False)
