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


@register("Slice")
class SliceBuilder(OpBuilder):
    """The bounds must be constant."""

    def build(self, x: Tensor, starts: Ints, ends: Ints, axes: Ints | None = None, steps: Ints | None = None) -> Tensor:
        firsts, stops = self.ints(starts, "start"), self.ints(ends, "end")
        chosen = range(len(firsts)) if axes is None else self.ints(axes, "list of axes")
        strides = [1] * len(firsts) if steps is None else self.ints(steps, "step")
        ranges = [range(size) for size in x.shape]
        for axis, first, stop, step in zip(chosen, firsts, stops, strides, strict=True):
            ranges[axis] = ranges[axis][max(first, -x.shape[axis]) : stop : step]  # ONNX clamps a start to 0 either way
        return fn.sliced(x, ranges)
