"""Ops that rearrange a tensor."""

import math

from qnnconv.frontend.builder import OpBuilder, Value, register
from qnnconv.graph import Tensor
from qnnconv.graph import functions as fn

Ints = Tensor | list[int]  # an input in newer opsets, an attribute in older ones


@register("Identity")
class IdentityBuilder(OpBuilder):
    def build(self, x: Value = None) -> Value:
        return x


@register("Reshape")
class ReshapeBuilder(OpBuilder):
    """The shape must be constant."""

    def build(self, x: Tensor, shape: Ints, *, allowzero: int = 0) -> Tensor:
        sizes = self.ints(shape, "shape")
        return x.reshape([x.shape[axis] if size == 0 and not allowzero else size for axis, size in enumerate(sizes)])


@register("Flatten")
class FlattenBuilder(OpBuilder):
    def build(self, x: Tensor, *, axis: int = 1) -> Tensor:
        self.require(-x.rank <= axis <= x.rank, f"axis {axis} is out of range for shape {list(x.shape)}")
        return x.reshape((math.prod(x.shape[:axis]), math.prod(x.shape[axis:])))


@register("Squeeze")
class SqueezeBuilder(OpBuilder):
    """The axes must be constant."""

    def build(self, x: Tensor, axes: Ints | None = None) -> Tensor:
        units = [axis for axis, size in enumerate(x.shape) if size == 1]
        return fn.squeeze(x, units if axes is None else self.ints(axes, "list of axes"))


@register("Unsqueeze")
class UnsqueezeBuilder(OpBuilder):
    """The axes must be constant."""

    def build(self, x: Tensor, axes: Ints) -> Tensor:
        return fn.unsqueeze(x, self.ints(axes, "list of axes"))


@register("Transpose")
class TransposeBuilder(OpBuilder):
    def build(self, x: Tensor, *, perm: list[int] | None = None) -> Tensor:
        return x.transpose(perm or range(x.rank)[::-1])


@register("Concat")
class ConcatBuilder(OpBuilder):
    def build(self, *parts: Tensor, axis: int) -> Tensor:
        return fn.concat(parts, axis)


@register("Split")
class SplitBuilder(OpBuilder):
    """The sizes must be constant."""

    def build(self, x: Tensor, split: Ints | None = None, *, axis: int = 0, num_outputs: int = 0) -> tuple[Tensor, ...]:
        if split is not None:
            return tuple(fn.split(x, axis, self.ints(split, "list of sizes")))
        count = len(self.node.output)
        size = math.ceil(x.shape[axis] / count)
        return tuple(fn.slice_axis(x, axis, part * size, (part + 1) * size) for part in range(count))
