"""Fusing decomposed activations. They are recognised by the function that they compute, whatever its spelling."""

import numpy as np

from qnnconv.graph import Array, Tensor
from qnnconv.graph.formulas import Formula, find_formula
from qnnconv.graph.ops import OPS
from qnnconv.graph.rewrite import Rules, either_order
from qnnconv.graph.types import FP16_MAX

MAX_OPS = 12  # GELU's tanh form, the longest spelling, has 9
ARITHMETIC = {"Add", "Sub", "Mul", "Div", "Neg"}
CURVES = {"Erf", "Tanh", "Sigmoid", "Clip", "Relu", "Min", "Max"}
# How far a formula may be from each op. The HTP's Gelu is itself further from the exact one than the tanh form is.
TOLERANCES = {"Gelu": 5e-4, "HardSwish": 1e-4}
MAX_SLOPE = 2  # a steeper gate's product would lose more of fp16's range
_OUTER = np.geomspace(8, FP16_MAX, 40)
PROBES = np.concatenate([-_OUTER[::-1], np.linspace(-8, 8, 513), _OUTER])

rules = Rules()


@rules("Mul")
def recognise_activation(y: Tensor) -> Tensor | None:
    """x * gate(x) -> Gelu(x) * scale or HardSwish(x) * scale, if the two agree at all the probes."""
    if not y.is_float or y.inputs[1].is_constant:
        return None
    # A gated activation multiplies by its own input, so that is a factor of `y`, or a factor of one of those.
    for x in dict.fromkeys([*y.inputs, *(x for each in y.inputs if each.op == "Mul" for x in each.inputs)]):
        if (formula := _curve(y, x)) is None:
            continue
        values = formula.at(PROBES, _run_in_float64)
        scale = values[-1] / PROBES[-1]
        for op, tolerance in TOLERANCES.items():
            exact = OPS[op].evaluate(PROBES)
            # The relative part allows for constants that were stored in fp16.
            if np.isfinite(scale) and scale and np.allclose(values / scale, exact, 4e-4, tolerance):
                return x.apply(op) if abs(scale - 1) < 1e-6 else x.apply(op) * scale
    return None


@rules("Mul")
def scale_into_silu(y: Tensor) -> Tensor | None:
    """x * Sigmoid(x * s) -> SiLU(x * s) / s, as for CLIP's QuickGELU. Both factors then fold into weights."""
    for x, gate in either_order(y):
        match gate:
            case Tensor("Sigmoid", [Tensor("Mul", [same, factor]) as scaled]) if same is x and gate.has_one_reader:
                if 1 < (factor.scalar or 0) <= MAX_SLOPE and len(x.readers) == 2:
                    return scaled * gate * (1 / (factor.scalar or 1))
    return None


def _curve(y: Tensor, x: Tensor) -> Formula | None:
    """`y` as a function of `x`, if it is one and has more than arithmetic in it."""
    formula = find_formula(y, lambda step: step is not x and step.op in ARITHMETIC | CURVES, MAX_OPS)
    return formula if formula and formula.argument is x and any(step.op in CURVES for step in formula.steps) else None


def _run_in_float64(step: Tensor, inputs: list[Array]) -> Array:
    return OPS[step.op].run(inputs, step.params, PROBES.dtype)
