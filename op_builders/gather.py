"""Reading by indices."""

import numpy as np

from qnnconv.errors import Refusal
from qnnconv.frontend.builder import OpBuilder, register
from qnnconv.graph import Operand, Tensor
from qnnconv.graph import functions as fn
from qnnconv.graph.ops.definition import resized


def from_start(indices: Tensor, size: Operand) -> Tensor:
    """Negative indices count from the end in ONNX, and abort the run on the HTP."""
    if indices.dtype.kind not in "iu":
        raise Refusal(f"the node is not valid: its indices are {indices.dtype}")
    wrapped = fn.where(indices < 0, indices + size, indices)
    if wrapped.is_constant and ((wrapped < 0) | (wrapped >= size)).value.any():
        raise Refusal("one of its constant indices is out of range")
    return wrapped


@register("Gather")
class GatherBuilder(OpBuilder):
    def build(self, x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
        return fn.take(x, from_start(indices, x.shape[fn.axis_of(x, axis)]), axis)


@register("GatherElements")
class GatherElementsBuilder(OpBuilder):
    def build(self, x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
        axis = fn.axis_of(x, axis)
        reached = resized(indices.shape, axis, x.shape[axis])
        fits = x.rank == indices.rank and all(part <= whole for part, whole in zip(reached, x.shape))
        self.require(fits, f"indices of shape {list(indices.shape)} do not fit data of shape {list(x.shape)}")
        x = fn.sliced(x, [range(size) for size in reached])
        if (shared := _along_one_axis(indices, axis)) is not None:
            return fn.take(x, from_start(shared, x.shape[axis]), axis)
        return x.apply("GatherElements", from_start(indices, x.shape[axis]), axis=axis)


def _along_one_axis(indices: Tensor, axis: int) -> Tensor | None:
    """The list of indices that was repeated along all other axes, as exporters do to take whole rows."""
    source = indices.inputs[0] if indices.op == "Tile" else indices
    return source.reshape((source.size,)) if source.size == source.shape[axis] == indices.shape[axis] else None


@register("Compress")
class CompressBuilder(OpBuilder):
    """The condition must be constant."""

    def build(self, x: Tensor, condition: Tensor, *, axis: int | None = None) -> Tensor:
        kept = self.model.constant(np.flatnonzero(self.numbers(condition, "condition")))
        x, axis = (x.reshape((x.size,)), 0) if axis is None else (x, axis)
        return fn.take(x, from_start(kept, x.shape[axis]), axis)


@register("OneHot")
class OneHotBuilder(OpBuilder):
    """The depth must be constant."""

    def build(self, indices: Tensor, depth: Tensor, values: Tensor, *, axis: int = -1) -> Tensor:
        (count,) = self.ints(depth, "depth")
        chosen = fn.unsqueeze(indices.cast(np.int64), [axis])
        chosen = fn.where(chosen < 0, chosen + count, chosen)
        classes = np.arange(count).reshape(resized((1,) * chosen.rank, fn.axis_of(chosen, axis), count))
        off, on = fn.split(values.reshape((2,)), 0, [1, 1])
        return fn.where(chosen.apply("Equal", classes), on, off)
