"""Sequences and optionals. They exist only while converting, as lists of tensors and as None."""

import numpy as np

from op_builders.control_flow import stack, tensor_of, unstack
from qnnconv.frontend.builder import OpBuilder, Value, register
from qnnconv.frontend.limits import require_steps
from qnnconv.frontend.proto import pb
from qnnconv.graph import Tensor
from qnnconv.graph import functions as fn


class SequenceBuilder(OpBuilder):
    def index(self, position: Tensor, length: int, last: int) -> int:
        (at,) = self.ints(position, "position")
        self.require(-length <= at <= last, f"position {at} is outside a sequence of {length}")
        return at + length if at < 0 else at


@register("SequenceEmpty", "SequenceConstruct")
class SequenceConstructBuilder(OpBuilder):
    def build(self, *items: Tensor, dtype: int = 1) -> list[Tensor]:
        return [tensor_of(item) for item in items]


@register("SequenceLength")
class SequenceLengthBuilder(OpBuilder):
    def build(self, items: list[Tensor]) -> Tensor:
        return self.model.constant(len(items), np.int64)


@register("SequenceAt")
class SequenceAtBuilder(SequenceBuilder):
    """With a run-time position, the items must have one shape."""

    def build(self, items: list[Tensor], position: Tensor) -> Tensor:
        if not position.is_constant and len({item.shape for item in items}) == 1:
            return self.call("Gather", stack(items, 0), position.reshape(()))
        return items[self.index(position, len(items), len(items) - 1)]


@register("SequenceInsert")
class SequenceInsertBuilder(SequenceBuilder):
    """The position must be constant."""

    def build(self, items: list[Tensor], item: Tensor, position: Tensor | None = None) -> list[Tensor]:
        require_steps(len(items) + 1)
        at = len(items) if position is None else self.index(position, len(items), len(items))
        return [*items[:at], tensor_of(item), *items[at:]]


@register("SequenceErase")
class SequenceEraseBuilder(SequenceBuilder):
    """The position must be constant."""

    def build(self, items: list[Tensor], position: Tensor | None = None) -> list[Tensor]:
        at = len(items) - 1 if position is None else self.index(position, len(items), len(items) - 1)
        return items[:at] + items[at + 1 :]


@register("SplitToSequence")
class SplitToSequenceBuilder(OpBuilder):
    """The sizes must be constant."""

    def build(self, x: Tensor, split: Tensor | None = None, *, axis: int = 0, keepdims: int = 1) -> list[Tensor]:
        if split is None and not keepdims:
            return unstack(x, axis)
        sizes = [1] if split is None else self.ints(split, "list of sizes")
        self.require(min(sizes, default=0) >= 0, f"the sizes {sizes[:8]} are negative")
        if split is not None and split.rank:
            require_steps(len(sizes))
            return fn.split(x, axis, sizes)
        starts = range(0, x.shape[axis], sizes[0])
        require_steps(len(starts))
        return [fn.slice_axis(x, axis, start, start + sizes[0]) for start in starts]


@register("ConcatFromSequence")
class ConcatFromSequenceBuilder(OpBuilder):
    def build(self, items: list[Tensor], *, axis: int, new_axis: int = 0) -> Tensor:
        self.require(items, "the sequence is empty")
        return stack(items, axis) if new_axis else fn.concat(items, axis)


@register("SequenceMap")
class SequenceMapBuilder(OpBuilder):
    def build(self, items: list[Tensor], *others: Value, body: "pb.GraphProto") -> tuple[list[Tensor], ...]:
        columns = [other if isinstance(other, list) else [other] * len(items) for other in others]
        rows = [self.scope.run_graph(body, *inputs) for inputs in zip(items, *columns, strict=True)]
        return tuple([tensor_of(row[output]) for row in rows] for output in range(len(body.output)))


@register("Optional")
class OptionalBuilder(OpBuilder):
    def build(self, value: Value = None, *, type: object = None) -> Value:
        return value


@register("OptionalHasElement")
class OptionalHasElementBuilder(OpBuilder):
    def build(self, value: Value = None) -> Tensor:
        return self.model.constant(value is not None)


@register("OptionalGetElement")
class OptionalGetElementBuilder(OpBuilder):
    def build(self, value: Value = None) -> Value:
        self.require(value is not None, "the optional is empty")
        return value
