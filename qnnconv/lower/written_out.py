"""Ops that the HTP lacks, written out in those that it has."""

import math

from qnnconv.graph import Tensor
from qnnconv.graph import functions as fn
from qnnconv.graph.rewrite import Rules

rules = Rules()


@rules("Erf")
def write_out_erf(erf: Tensor) -> Tensor:
    """tanh of an odd polynomial, within 4e-5."""
    x = fn.clip(erf.inputs[0], -4, 4)
    square = x * x
    return (x * (2 / math.sqrt(math.pi) + square * (0.104081 - 0.0017865 * square))).apply("Tanh")
