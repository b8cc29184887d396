"""Arithmetic, comparisons and logic."""

import functools
import math
from typing import ClassVar

from qnnconv.frontend.builder import OpBuilder, register
from qnnconv.graph import Tensor
from qnnconv.graph import functions as fn
from qnnconv.graph.integers import floor_mod
from qnnconv.graph.types import BOOL, FLOAT32

_BINARY = ("Add", "Sub", "Mul", "Div", "Equal", "Less", "Greater", "LessOrEqual", "GreaterOrEqual", "And", "Or", "Xor")


@register(*_BINARY)
@register("Not", "Abs", "Neg", "Sign", "Floor", "Ceil", "Round", "Exp", "Log", "Sqrt", "Sin", "Cos", "Atan", "Erf")
@register("Where", "IsNaN", "Relu", "Sigmoid", "Tanh", "HardSwish", "Softplus", "Log1p", "Expm1")
class OneToOneBuilder(OpBuilder):
    RENAMED: ClassVar = {
        "LessOrEqual": "LessEqual",
        "GreaterOrEqual": "GreaterEqual",
        "Where": "Select",
        "IsNaN": "IsNan",
    }

    def build(self, x: Tensor, *others: Tensor) -> Tensor:
        op = self.node.op_type
        count = 3 if op == "Where" else 2 if op in _BINARY else 1
        self.require(1 + len(others) == count, f"the node is not valid: it has {1 + len(others)} inputs, not {count}")
        return x.apply(self.RENAMED.get(op, op), *others)


@register("Max", "Min", "Sum")
class VariadicBuilder(OpBuilder):
    def build(self, *operands: Tensor) -> Tensor:
        op = "Add" if self.node.op_type == "Sum" else self.node.op_type
        return functools.reduce(lambda a, b: a.apply(op, b), operands)


@register("Mean")
class MeanBuilder(OpBuilder):
    def build(self, *operands: Tensor) -> Tensor:
        return functools.reduce(Tensor.__add__, (x / len(operands) for x in operands))


@register("Pow")
class PowBuilder(OpBuilder):
    def build(self, x: Tensor, exponent: Tensor) -> Tensor:
        if x.is_float or not exponent.is_float:
            return x.apply("Pow", exponent.cast(x.dtype))
        is_whole, exact = exponent.apply("Floor").apply("Equal", exponent), x.apply("Pow", exponent.cast(x.dtype))
        if is_whole.scalar:
            return exact
        return fn.where(is_whole, exact, x.cast(FLOAT32).apply("Pow", exponent.cast(FLOAT32)).cast(x.dtype))


@register("Mod")
class ModBuilder(OpBuilder):
    def build(self, a: Tensor, b: Tensor, *, fmod: int = 0) -> Tensor:
        return a.apply("Rem", b) if fmod else floor_mod(a, b)


@register("IsInf")
class IsInfBuilder(OpBuilder):
    def build(self, x: Tensor, *, detect_negative: int = 1, detect_positive: int = 1) -> Tensor:
        found = fn.broadcast_to(self.model.constant(False), x.shape)
        for sign, wanted in ((-1, detect_negative), (1, detect_positive)):
            found = x.apply("Equal", sign * math.inf) | found if wanted else found
        return found


@register("Dropout")
class DropoutBuilder(OpBuilder):
    """Not in training mode, unless the ratio is 0."""

    def build(
        self, x: Tensor, ratio: Tensor | float = 0.5, training: Tensor | None = None, *, seed: int = 0
    ) -> tuple[Tensor, Tensor]:
        if training is not None and any(self.numbers(training, "training mode")):
            drops = not isinstance(ratio, Tensor) or any(self.numbers(ratio, "ratio"))
            self.require(not drops, "it drops values at random, as in training", "Export the model for inference")
        return x, fn.broadcast_to(self.model.constant(True, BOOL if self.opset >= 10 else x.dtype), x.shape)
