"""The axes along which a wide tensor's values can share one exponent, which costs a fraction of one for each value.

They can if only the largest count anyway: the powers in a frame are summed into bands, and a root halves the span.
"""

import itertools
import operator
from collections.abc import Collection, Sequence

from qnnconv.graph import Shape, Tensor, Trait


def shareable_axes(formulas: Sequence[Tensor]) -> dict[Tensor, set[int]]:
    """For ops in the graph's order. Axes of length 1 are always among them."""
    found: dict[Tensor, set[int]] = {}
    for x in reversed(formulas):
        allowed = [_allowed_by(y, x, found[y]) for y in x.readers if y in found]
        is_last_root = x.op == "Sqrt" and not allowed
        axes = set.intersection(*allowed) if allowed else set(range(1, x.rank) if is_last_root else ())
        found[x] = axes | {axis for axis, size in enumerate(x.shape) if size == 1}
    return found


def _allowed_by(y: Tensor, x: Tensor, own: set[int]) -> set[int]:
    """The axes of `x` for its reader `y`, whose own are `own`."""
    match y.op:
        case "Add" | "Sub" | "Mul" | "Neg" | "Abs" | "Relu" | "Sqrt" | "Slice":
            return own
        case "ReduceSum" | "ReduceMean":
            return own | set(y.params["axes"])
        case "Transpose":
            return {y.params["perm"][axis] for axis in own}
        case "Reshape":
            return axes_within(own, y.shape, x.shape)
        case "MatMul":
            return {x.rank - (1 if x is y.inputs[0] or y.params.get("transpose_in1") else 2)}
    return {y.params.get("axis", x.rank - 1)} if y.is_a(Trait.PRODUCT, Trait.SEARCH) else set()


def axes_within(axes: Collection[int], shape: Shape, reshaped: Shape) -> set[int]:
    """The axes of `reshaped` along which only these axes of `shape` vary."""
    others = [span for axis, span in enumerate(_spans(shape)) if axis not in axes and shape[axis] > 1]
    return {
        axis
        for axis, (outer, inner) in enumerate(_spans(reshaped))
        if outer == inner or all(outer % end == 0 or start % inner == 0 for start, end in others)
    }


def _spans(shape: Shape) -> list[tuple[int, int]]:
    """For each axis, how many elements the axes before it index, without it and with it."""
    return list(itertools.pairwise(itertools.accumulate(shape, operator.mul, initial=1)))
