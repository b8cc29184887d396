"""Elementwise formulas of one tensor: finding them in a graph, and evaluating them at chosen points."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from qnnconv.graph import Array, Kind, Tensor
from qnnconv.graph.analysis import propagate
from qnnconv.graph.ops import OPS

MAX_STEPS = 256  # keeps the search short in a graph that is one long elementwise chain


def run_step(step: Tensor, inputs: list[Array]) -> Array:
    return OPS[step.op].run(inputs, step.params, step.dtype)


class Formula(NamedTuple):
    """`result` as a function of `argument`. The ops between them are `steps`, and their constants are scalars."""

    argument: Tensor
    steps: set[Tensor]
    result: Tensor

    def at(self, points: Array, run: Callable[[Tensor, list[Array]], Array] = run_step) -> Array:
        """The result where the argument is `points`."""
        values = {self.argument: points}

        def evaluate(y: Tensor) -> Array:
            return np.asarray(y.value.flat[0]) if y.is_constant else run(y, [values[x] for x in y.inputs])

        return propagate(self.result, values, evaluate)


def find_formula(result: Tensor, is_step: Callable[[Tensor], bool], max_steps: int = MAX_STEPS) -> Formula | None:
    """Follows the elementwise ops that `is_step` accepts. None unless they lead to one tensor of the result's shape."""
    arguments, steps = set[Tensor](), set[Tensor]()
    stack = [result]
    while stack:
        if (x := stack.pop()) in steps or x.scalar is not None:
            continue
        if x.is_a(Kind.ELEMENTWISE) and is_step(x):
            steps.add(x)
            stack += x.inputs
        else:
            arguments.add(x)
        if len(arguments) > 1 or len(steps) > max_steps:
            return None
    return next((Formula(x, steps, result) for x in arguments if x.shape == result.shape), None)
