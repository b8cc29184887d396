"""The HTP has no branches: it computes every path, and then selects. This keeps the paths not taken harmless."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from qnnconv.errors import Refusal
from qnnconv.graph import Graph, Operand, Tensor
from qnnconv.graph import functions as fn


class InvalidPath(Refusal):
    """On a path chosen at run time, a node gets shapes that ONNX itself rejects, so a run that goes there fails."""


class ConditionalGraph(Graph):
    """While `condition` is false at run time, no op that is emitted can abort the run."""

    condition: Tensor | None = None  # a scalar

    @contextlib.contextmanager
    def only_if(self, condition: Tensor | None) -> Iterator[None]:
        outer = self.condition
        if condition is not None:
            self.condition = condition if outer is None else outer & condition
        try:
            yield
        finally:
            self.condition = outer

    def emit(self, op: str, *operands: Operand, **params: Any) -> Tensor:
        second = operands[1] if len(operands) > 1 else None
        if self.condition is not None and isinstance(second, Tensor) and not (second.is_constant or second.is_float):
            if op.startswith(("Gather", "Scatter")):
                operands = (operands[0], fn.where(self.condition, second, 0), *operands[2:])
            elif op == "Div":
                operands = (operands[0], fn.where(self.condition, second, 1))
        return super().emit(op, *operands, **params)


def aborting_if(failed: Tensor, value: Tensor) -> Tensor:
    """Gives `value`. If `failed` is true, an index out of range aborts the run; if the HTP goes on, it gives zeros."""
    index = fn.where(failed, value.graph.constant(1000, np.int32), 0).reshape((1,))
    table = value.graph.constant(np.arange(1, 17).reshape(2, 8), np.float32)
    survived = fn.reduce("ReduceMax", table.apply("CheckedGather", index, axis=0), [0, 1], keep=False) > 0
    return fn.where(survived & ~failed, value, 0)
