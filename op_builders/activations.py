"""Activations with parameters."""

import math

import numpy as np

from qnnconv.frontend.builder import OpBuilder, register
from qnnconv.graph import Tensor
from qnnconv.graph import functions as fn


@register("Clip")
class ClipBuilder(OpBuilder):
    def build(
        self,
        x: Tensor,
        low: Tensor | None = None,
        high: Tensor | None = None,
        *,
        min: float = -math.inf,
        max: float = math.inf,
    ) -> Tensor:
        if all(bound is None or bound.is_constant for bound in (low, high)):
            return fn.clip(x, min if low is None else low.value.item(), max if high is None else high.value.item())
        x = x if low is None else x.apply("Max", low)
        return x if high is None else x.apply("Min", high)


@register("HardSigmoid")
class HardSigmoidBuilder(OpBuilder):
    def build(self, x: Tensor, *, alpha: float = 0.2, beta: float = 0.5) -> Tensor:
        return fn.clip(x * alpha + beta, 0, 1)


@register("LeakyRelu")
class LeakyReluBuilder(OpBuilder):
    def build(self, x: Tensor, *, alpha: float = 0.01) -> Tensor:
        return x.apply("Prelu", alpha)


@register("Gelu")
class GeluBuilder(OpBuilder):
    def build(self, x: Tensor, *, approximate: str = "none") -> Tensor:
        if approximate == "tanh":
            return x * 0.5 * (((x + x * x * x * 0.044715) * math.sqrt(2 / math.pi)).apply("Tanh") + 1)
        return x.apply("Gelu")


@register("PRelu")
class PReluBuilder(OpBuilder):
    def build(self, x: Tensor, slope: Tensor) -> Tensor:
        return fn.broadcast_to(x, slope.shape).apply("Prelu", slope)


@register("Elu")
class EluBuilder(OpBuilder):
    def build(self, x: Tensor, *, alpha: float = 1.0) -> Tensor:
        return x.apply("Elu", alpha=float(alpha))


@register("Selu")
class SeluBuilder(OpBuilder):
    def build(self, x: Tensor, *, alpha: float = 1.6732632, gamma: float = 1.050701) -> Tensor:
        return x.apply("Elu", alpha=float(alpha)) * gamma


@register("Celu")
class CeluBuilder(OpBuilder):
    def build(self, x: Tensor, *, alpha: float = 1.0) -> Tensor:
        return x.apply("Relu") + (x.apply("Min", 0) / alpha).apply("Expm1") * alpha


@register("Swish")
class SwishBuilder(OpBuilder):
    def build(self, x: Tensor, *, alpha: float = 1.0) -> Tensor:
        return x * (x * alpha).apply("Sigmoid")


@register("Softmax", "LogSoftmax", "Hardmax")
class SoftmaxBuilder(OpBuilder):
    def build(self, x: Tensor, *, axis: int | None = None) -> Tensor:
        if not x.size:
            return x
        if self.opset >= 13:
            return fn.along(x, -1 if axis is None else axis, self._of_rows)
        first = fn.axis_of(x, 1 if axis is None else axis)  # the old form joins this axis and all later ones
        return self._of_rows(x.reshape((*x.shape[:first], -1))).reshape(x.shape)

    def _of_rows(self, x: Tensor) -> Tensor:
        if self.node.op_type == "Hardmax":
            return x.apply("ArgMax", axis=x.rank - 1).apply("Equal", np.arange(x.shape[-1])).cast(x.dtype)
        return x.apply(self.node.op_type)
