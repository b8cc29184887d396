"""Pushing a scalar factor upstream, towards weights or a small operand that can take it."""

from collections.abc import Callable

from qnnconv.graph.ops import Trait
from qnnconv.graph.tensor import Tensor


def push_factor(y: Tensor, factor: float, scale: Callable[[Tensor], Tensor | None]) -> Tensor | None:
    """f(x) * factor -> f(x * factor), or None. `scale` gives an input times the factor, or None to decline."""
    if y.is_a("Add", "Sub", "Concat"):
        parts = [scaled for x in y.inputs if (scaled := scale(x)) is not None]
        return y.with_inputs(*parts) if len(parts) == len(y.inputs) else None
    commutes = y.is_a(Trait.RESHUFFLE, "Neg") or (factor > 0 and y.is_a("Relu", "PoolMax2d", "FakeQuantize"))
    for x in y.inputs if commutes or y.is_a("Mul", "MatMul") else ():
        if y.inputs.count(x) == 1 and (scaled := scale(x)) is not None:
            changes = {"encoding": y.params["encoding"].scaled(factor)} if y.op == "FakeQuantize" else {}
            return y.with_inputs(*(scaled if each is x else each for each in y.inputs), **changes)
    return None
