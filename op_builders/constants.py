"""Ops whose values are known when converting."""

from typing import Any

import numpy as np

from qnnconv.frontend.builder import OpBuilder, register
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
    """The inputs must be constant."""

    def build(self, start: Tensor, limit: Tensor, delta: Tensor, *, stash_type: int = 1) -> Tensor:
        (first,), (stop,), (step,) = (self.numbers(x, "range") for x in (start, limit, delta))
        count = max(int(-((first - stop) // step)), 0)
        return self.model.graph.lazy_constant((count,), start.dtype, lambda: first + np.arange(count) * step)
