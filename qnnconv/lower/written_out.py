"""Ops that the HTP lacks, written out in those that it has."""

import math

from qnnconv.graph import Tensor
from qnnconv.graph import functions as fn
from qnnconv.graph.rewrite import Rules

rules = Rules()


@rules("Rem")
def write_out_remainder(remainder: Tensor) -> Tensor:
    a, b = remainder.inputs
    if not remainder.is_float:
        return a - a / b * b
    size, period = a.apply("Abs"), b.apply("Abs")
    rest = size - (size / period).apply("Floor") * period
    # The HTP's quotient may be a little off, and so on the wrong side of a whole number.
    rest = fn.where(rest < 0, rest + period, fn.where(rest >= period, rest - period, rest))
    return rest * a.apply("Sign")


@rules("Erf")
def write_out_erf(erf: Tensor) -> Tensor:
    """tanh of an odd polynomial, within 4e-5."""
    x = fn.clip(erf.inputs[0], -4, 4)
    square = x * x
    return (x * (2 / math.sqrt(math.pi) + square * (0.104081 - 0.0017865 * square))).apply("Tanh")


@rules("Expm1")
def write_out_expm1(y: Tensor) -> Tensor:
    x = y.inputs[0]
    near = fn.clip(x, -1, 1)
    return fn.where(x.apply("Abs") < 0.25, near * (1 + near * (0.5 + near * (1 / 6))), x.apply("Exp") - 1)


@rules("Log1p")
def write_out_log1p(y: Tensor) -> Tensor:
    """Near zero, where fp16 would lose x in 1 + x, it is the series of 2 atanh(x / (2 + x))."""
    x = y.inputs[0]
    ratio = (near := fn.clip(x, -0.5, 0.5)) / (near + 2)
    square = ratio * ratio
    return fn.where(x.apply("Abs") < 0.5, ratio * (2 + square * (2 / 3 + square * 0.4)), (x + 1).apply("Log"))


@rules("Softplus")
def write_out_softplus(y: Tensor) -> Tensor | None:
    """The HTP's own is 3% off, and NaN far below zero. The polynomial is log(1 + e), within 0.05% of it."""
    if all(reader.op == "Tanh" for reader in y.readers):
        return None
    x = y.inputs[0]
    e = (-x.apply("Abs")).apply("Exp")
    return x.apply("Relu") + e * (0.99955 + e * (-0.48550 + e * (0.25172 + e * -0.07285)))


@rules("Tanh")
def write_out_mish_gate(y: Tensor) -> Tensor | None:
    match y.inputs[0]:
        case Tensor("Softplus", [x]):
            gate = x.apply("Sigmoid")
            gate = gate * (2 - gate)
            return gate / (2 - gate)
    return None
