"""Finding the largest and the smallest values."""

import numpy as np

from op_builders.scatter import scatter_elements
from qnnconv.frontend.builder import OpBuilder, register
from qnnconv.graph import Tensor
from qnnconv.graph import functions as fn
from qnnconv.graph.integers import EXACT_IN_FLOAT32, floor_divide, floor_mod, is_narrow
from qnnconv.graph.types import INT32, INT64

LONGEST_SORT = 2**12  # two places in a row of this length make one key that float32 holds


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
        rows = fn.move_axis(x, axis, -1)
        self.require(0 <= count <= rows.shape[-1], f"it cannot take {count} of {rows.shape[-1]} values")
        keys = rows if rows.is_float else rows.cast(INT32)
        keys = keys if largest else -keys if keys.is_float else -1 - keys
        if not x.is_float and not is_narrow(x.dtype) and count > 1:
            places = _top_wide_integers(keys, count)
        else:
            places = _top(keys, count) if self.wants(1) or count == 1 else keys.apply("TopK", k=count)
        return fn.move_axis(_pick(rows, places), -1, axis), fn.move_axis(places, -1, axis).cast(INT64)


def _pick(rows: Tensor, places: Tensor) -> Tensor:
    return rows.apply("GatherElements", places, axis=rows.rank - 1)


def _top(x: Tensor, k: int) -> Tensor:
    """The places of each row's k largest values. Equals come earliest first, which the HTP's TopK does not keep to."""
    last, length = x.rank - 1, x.shape[-1]
    if k == 1:
        return x.apply("ArgMax", axis=last)
    places = x.apply("TopK", k=k)
    if not places.size or x.is_constant:
        return places
    values = _pick(x, places)
    least = fn.slice_axis(values, last, -1, None)
    if k < length and (k + 1) * length > EXACT_IN_FLOAT32:  # first choose the k, in their own order, and then sort them
        chosen = _by_class((x <= least).cast(INT32) + (x < least).cast(INT32), k)
        return _pick(chosen, _top(_pick(x, chosen), k))
    if k * length > EXACT_IN_FLOAT32:
        return places
    steps = (fn.slice_axis(values, last, 1, None) < fn.slice_axis(values, last, 0, -1)).cast(INT32)
    ranks = fn.pad_axis(steps, last, 1, 0).apply("CumSum", axis=last)  # equal values share one
    unplaced = fn.where(x < least, k, fn.slice_axis(ranks, last, -1, None))
    return _by_class(scatter_elements(unplaced, places, ranks, last), k)


def _by_class(classes: Tensor, k: int) -> Tensor:
    """The first k places in the order of their classes, and within a class in their own."""
    length = classes.shape[-1]
    return (classes * -length + -np.arange(length)).apply("TopK", k=k)


def _top_wide_integers(x: Tensor, k: int) -> Tensor:
    """The HTP compares them in float32, so they are sorted by two digits in turn."""
    base = EXACT_IN_FLOAT32 // 2 - 1
    if x.shape[-1] > LONGEST_SORT:  # narrow the row down: clipping around the kth keeps which values belong
        kth = _pick(x, fn.slice_axis(x.apply("TopK", k=k), -1, -1, None))
        chosen = _top(fn.clip(x - kth, -base, base), k)
        return chosen if k > LONGEST_SORT else _pick(chosen, _top_wide_integers(_pick(x, chosen), k))
    by_low_digit = _top(floor_mod(x, base), x.shape[-1])
    return _pick(by_low_digit, _top(_pick(floor_divide(x, base), by_low_digit), k))
