"""A float formula from one integer to another, such as T5's position buckets, is looked up in a table."""

from collections.abc import Iterable

import numpy as np

from qnnconv.graph import Array, Tensor
from qnnconv.graph import functions as fn
from qnnconv.graph.analysis import Derived
from qnnconv.graph.integers import INT32_MAX, INT32_MIN, is_integer
from qnnconv.graph.ops import OPS, Kind
from qnnconv.graph.ranges import Bounds
from qnnconv.graph.rewrite import Rules
from qnnconv.graph.types import FP16_MAX, INT32
from qnnconv.passes.canonicalize.whole_numbers.whole import Integers, is_wide_float

LOWEST_ENTRY, MAX_ENTRY = -(2**13), 2**16  # beyond them the formula is computed in fp16


class Arguments(Derived[Tensor | None]):
    """The one whole-valued tensor that a tensor is an elementwise function of, with numbers as its only constants."""

    def __init__(self, integers: Integers) -> None:
        super().__init__()
        self.integers = integers

    def sources(self, tensor: Tensor) -> Iterable[Tensor]:
        if not tensor.inputs or OPS[tensor.op].kind is not Kind.ELEMENTWISE or "encoding" in tensor.params:
            return ()
        return (x for x in tensor.inputs if x.scalar is None and self.integers(tensor) is None)

    def derive(self, tensor: Tensor) -> Tensor | None:
        if self.integers(tensor) is not None:
            return None if tensor.is_constant else tensor
        arguments = set(map(self, self.sources(tensor)))
        return arguments.pop() if len(arguments) == 1 else None


def rules(integers: Integers, bounds: Bounds) -> Rules:
    found, arguments = Rules(), Arguments(integers)

    @found("Cast", "Floor", "Ceil", "Round")
    def look_up_rounded_formula(y: Tensor) -> Tensor | None:
        x = y.inputs[0]
        if not is_wide_float(x) or (y.op == "Cast" and not is_integer(y.dtype)):
            return None
        argument = arguments(x)
        if argument is None or argument is x or argument.shape != y.shape or (whole := integers(argument)) is None:
            return None
        low, high = bounds(whole)
        first, last = int(max(low, LOWEST_ENTRY)), int(min(high, MAX_ENTRY))
        if first > last:
            return None
        entries = np.nan_to_num(Formula(argument, np.arange(first, last + 1))(x))
        rounding = np.trunc if y.op == "Cast" else OPS[y.op].evaluate
        table = y.graph.constant(np.clip(rounding(entries.astype(np.float64)), INT32_MIN, INT32_MAX), INT32)
        clipped = fn.clip(whole, first, last)
        result = fn.take(table, clipped - first, 0)
        if low < first or high > last:
            computed = y.with_inputs(fn.clip(x, -FP16_MAX, FP16_MAX)).cast(INT32)
            result = fn.where(clipped.apply("Equal", whole), result, computed)
        return result.cast(y.dtype)

    return found


class Formula(Derived[Array]):
    """The values of a function of `argument` at some points, as float32 gives them."""

    def __init__(self, argument: Tensor, points: Array) -> None:
        super().__init__()
        self.argument, self.points = argument, points.astype(argument.dtype)

    def sources(self, tensor: Tensor) -> Iterable[Tensor]:
        return () if tensor is self.argument else tensor.inputs

    def derive(self, tensor: Tensor) -> Array:
        if tensor is self.argument:
            return self.points
        if tensor.is_constant:
            return tensor.value.ravel()[:1]
        return OPS[tensor.op].run([self(x) for x in tensor.inputs], tensor.params, tensor.dtype)
