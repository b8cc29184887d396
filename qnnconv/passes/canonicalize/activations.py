"""Recognising written-out activations by the function that they compute, so that the spelling does not matter."""

from collections.abc import Iterator

import numpy as np

from qnnconv.graph import Array, Tensor
from qnnconv.graph.ops import OPS
from qnnconv.graph.rewrite import Rules

MAX_OPS = 12
ARITHMETIC = {"Add", "Sub", "Mul", "Div", "Neg"}
CURVES = {"Erf", "Tanh", "Sigmoid", "Clip", "Relu", "Min", "Max"}
# How far a formula may be from each op. The HTP's Gelu is itself further from the exact one than the tanh form is.
TOLERANCES = {"Gelu": 5e-4, "HardSwish": 1e-4}
_OUTER = np.geomspace(8, 65504, 40)
PROBES = np.concatenate([-_OUTER[::-1], np.linspace(-8, 8, 513), _OUTER])

rules = Rules()


@rules("Mul")
def recognise_activation(y: Tensor) -> Tensor | None:
    if not y.is_float or y.inputs[1].is_constant:
        return None
    for x, formula in _functions_of_one_tensor(y):
        if not any(step.op in CURVES for step in formula):
            continue
        values = _evaluate(y, x)
        scale = values[-1] / PROBES[-1]
        for op, tolerance in TOLERANCES.items():
            exact = OPS[op].evaluate(PROBES)
            # The relative part allows for constants that were stored in fp16.
            if np.isfinite(scale) and scale and np.allclose(values / scale, exact, 4e-4, tolerance):
                return x.apply(op) if abs(scale - 1) < 1e-6 else x.apply(op) * scale
    return None


def _functions_of_one_tensor(y: Tensor) -> Iterator[tuple[Tensor, list[Tensor]]]:
    """Each nearby tensor of which `y` is an elementwise function, with the ops in between."""
    for x in _ancestors(y):
        formula, stack = list[Tensor](), [y]
        while stack and len(formula) <= MAX_OPS:
            step = stack.pop()
            if step is x or step in formula or step.scalar is not None:
                continue
            if step.op not in ARITHMETIC | CURVES:
                break
            formula.append(step)
            stack += step.inputs
        else:
            if not stack and x.shape == y.shape:
                yield x, formula


def _ancestors(y: Tensor) -> list[Tensor]:
    """A gated activation multiplies by its own input, so that is among the first few."""
    first = [x for x in y.inputs if not x.is_constant]
    return list(
        dict.fromkeys(first + [x for each in first if each.op == "Mul" for x in each.inputs if not x.is_constant])
    )


def _evaluate(y: Tensor, x: Tensor) -> Array:
    known = {x: PROBES}

    def value(step: Tensor) -> Array:
        if step not in known:
            inputs = [value(each) for each in step.inputs]
            known[step] = OPS[step.op].run(inputs, step.params, PROBES.dtype) if inputs else np.array(step.scalar)
        return known[step]

    return value(y)
