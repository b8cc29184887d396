"""Functions of one input that the HTP lacks, by formulas that neither cancel nor overflow in fp16."""

import math
from collections.abc import Callable

from qnnconv.frontend.builder import OpBuilder, register
from qnnconv.graph import Tensor


def _root(x: Tensor) -> Tensor:
    return x.apply("Sqrt")


def _asinh(x: Tensor) -> Tensor:
    size = x.apply("Abs")
    longer, shorter = size.apply("Max", 1), size.apply("Min", 1)
    slope = shorter / longer
    excess = slope * slope / (_root(slope * slope + 1) + 1)  # sqrt(1 + slope^2) - 1
    return x.apply("Sign") * (longer.apply("Log") + (shorter + excess).apply("Log1p"))


_FORMULAS: dict[str, Callable[[Tensor], Tensor]] = {
    "Reciprocal": lambda x: 1 / x,
    "Softsign": lambda x: x / (x.apply("Abs") + 1),
    "Mish": lambda x: x * x.apply("Softplus").apply("Tanh"),
    "Tan": lambda x: x.apply("Sin") / x.apply("Cos"),
    "Asin": lambda x: (x / (_root((1 - x) * (x + 1)) + 1)).apply("Atan") * 2,
    "Acos": lambda x: (_root(1 - x) / (_root(x + 1) + math.sqrt(2))).apply("Atan") * 4,
    "Sinh": lambda x: (x.apply("Expm1") - (-x).apply("Expm1")) * 0.5,
    "Cosh": lambda x: (x.apply("Exp") + (-x).apply("Exp")) * 0.5,
    "Asinh": _asinh,
    "Acosh": lambda x: _asinh(_root((x - 1) * 0.5)) * 2,
    "Atanh": lambda x: (x.apply("Log1p") - (-x).apply("Log1p")) * 0.5,
}


@register(*_FORMULAS)
class FormulaBuilder(OpBuilder):
    def build(self, x: Tensor) -> Tensor:
        return _FORMULAS[self.node.op_type](x)
