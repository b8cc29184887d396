"""Arithmetic, comparisons and logic."""

import functools
from typing import ClassVar

from qnnconv.frontend.builder import OpBuilder, register
from qnnconv.graph import Tensor


@register("Add", "Sub", "Mul", "Div", "Equal", "Less", "Greater", "LessOrEqual", "GreaterOrEqual", "And", "Or", "Xor")
@register("Not", "Abs", "Neg", "Sign", "Floor", "Ceil", "Round", "Exp", "Log", "Sqrt", "Sin", "Cos", "Atan", "Erf")
@register("Where", "IsNaN", "Relu", "Sigmoid", "Tanh", "HardSwish")
class OneToOneBuilder(OpBuilder):
    RENAMED: ClassVar = {
        "LessOrEqual": "LessEqual",
        "GreaterOrEqual": "GreaterEqual",
        "Where": "Select",
        "IsNaN": "IsNan",
    }

    def build(self, x: Tensor, *others: Tensor) -> Tensor:
        return x.apply(self.RENAMED.get(self.node.op_type, self.node.op_type), *others)


@register("Max", "Min")
class ExtremeBuilder(OpBuilder):
    def build(self, *operands: Tensor) -> Tensor:
        return functools.reduce(lambda a, b: a.apply(self.node.op_type, b), operands)


@register("Pow")
class PowBuilder(OpBuilder):
    def build(self, x: Tensor, exponent: Tensor) -> Tensor:
        return x.apply("Pow", exponent.cast(x.dtype))


@register("Reciprocal")
class ReciprocalBuilder(OpBuilder):
    def build(self, x: Tensor) -> Tensor:
        return 1 / x
