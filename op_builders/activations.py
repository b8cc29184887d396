"""Activations with parameters."""

import math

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


@register("Softmax")
class SoftmaxBuilder(OpBuilder):
    def build(self, x: Tensor, *, axis: int | None = None) -> Tensor:
        if self.opset >= 13:
            return fn.along(x, -1 if axis is None else axis, lambda rows: rows.apply("Softmax"))
        first = fn.axis_of(x, 1 if axis is None else axis)  # the old form joins this axis and all later ones
        return x.reshape((*x.shape[:first], -1)).apply("Softmax").reshape(x.shape)
