"""Ops whose values are known when converting."""

from typing import Any

import numpy as np

from op_builders.slices import constant_distance
from qnnconv.frontend.builder import OpBuilder, register
from qnnconv.frontend.weights import element_type
from qnnconv.graph import Tensor
from qnnconv.graph import functions as fn


@register("Constant")
class ConstantBuilder(OpBuilder):
    def build(self, **attributes: Any) -> Tensor:
        ((kind, value),) = attributes.items()
        if isinstance(value, Tensor):
            return value
        return self.model.constant(value, np.float32 if "float" in kind else np.int64 if "int" in kind else object)


@register("ConstantOfShape")
class ConstantOfShapeBuilder(OpBuilder):
    """The shape must be constant."""

    def build(self, shape: Tensor, *, value: Tensor | None = None) -> Tensor:
        fill = self.model.constant(0, np.float32) if value is None else value.reshape(())
        return fn.broadcast_to(fill, self.ints(shape, "shape"))


@register("Shape")
class ShapeBuilder(OpBuilder):
    def build(self, x: Tensor, *, start: int = 0, end: int | None = None) -> Tensor:
        return self.model.constant(x.shape[start:end], np.int64)


@register("Size")
class SizeBuilder(OpBuilder):
    def build(self, x: Tensor) -> Tensor:
        return self.model.constant(x.size, np.int64)


@register("Range")
class RangeBuilder(OpBuilder):
    """The inputs must be constant, or the limit must be the start plus a constant."""

    def build(self, start: Tensor, limit: Tensor, delta: Tensor, *, stash_type: int = 1) -> Tensor:
        if not start.is_constant and (length := constant_distance(start, limit, 0)) is not None:
            zero, end = (self.model.constant(number, start.dtype) for number in (0, length))
            return start.reshape(()) + self.build(zero, end, delta)
        (first,), (stop,), (step,) = (self.numbers(x, "range") for x in (start, limit, delta))
        count = max(int(-((first - stop) // step)), 0)
        return self.model.graph.lazy_constant((count,), start.dtype, lambda: first + np.arange(count) * step)


@register("EyeLike")
class EyeLikeBuilder(OpBuilder):
    def build(self, x: Tensor, *, dtype: int | None = None, k: int = 0) -> Tensor:
        rows, columns = x.shape
        kind = x.dtype if dtype is None else element_type(dtype)
        return self.model.graph.lazy_constant(x.shape, kind, lambda: np.eye(rows, columns, k, bool))
