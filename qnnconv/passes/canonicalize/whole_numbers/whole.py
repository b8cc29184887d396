"""Float arithmetic on provably whole numbers, done in int32 where something exact depends on it."""

from collections.abc import Iterable

import numpy as np

from qnnconv.graph import Array, Tensor
from qnnconv.graph.analysis import Derived
from qnnconv.graph.integers import EXACT_IN_FLOAT32, EXACT_IN_FP16, floor_divide
from qnnconv.graph.ops.elementwise import COMPARISONS
from qnnconv.graph.ranges import Bounds
from qnnconv.graph.rewrite import Rules
from qnnconv.graph.types import BOOL, INT32

_MAX_CONSTANT = 2**20  # elements; a larger one is a weight, and is not read

_KEEP_WHOLE = {
    *("Add", "Sub", "Mul", "Rem", "Neg", "Abs", "Sign", "Max", "Min", "Relu", "Clip", "Select"),
    *("Floor", "Ceil", "Round", "ReduceSum", "ReduceMax", "ReduceMin", "CumSum", "ScatterRows"),
    *("Reshape", "Transpose", "Slice", "Concat", "Tile", "Pad", "Gather", "GatherElements"),
}


def is_wide_float(x: Tensor) -> bool:
    return x.dtype.kind == "f" and x.dtype.itemsize >= 4


class Integers(Derived[Tensor | None]):
    """For a float tensor whose values are provably whole, the same values computed in int32."""

    def sources(self, tensor: Tensor) -> Iterable[Tensor]:
        follows = is_wide_float(tensor) and (tensor.op in _KEEP_WHOLE or tensor.op == "Cast")
        return (x for x in tensor.inputs if follows and x.is_float and not x.is_constant)

    def derive(self, tensor: Tensor) -> Tensor | None:
        if not is_wide_float(tensor):
            return None
        if tensor.is_constant:
            return tensor.cast(INT32) if tensor.size <= _MAX_CONSTANT and _all_whole(tensor.value) else None
        if tensor.op == "Cast":
            return self(source) if (source := tensor.inputs[0]).is_float else source.cast(INT32)
        numbers = {key: number for key, number in tensor.params.items() if isinstance(number, float)}
        if tensor.op not in _KEEP_WHOLE or not _all_whole(np.array(list(numbers.values()))):
            return None
        if (inputs := self.of_inputs(tensor)) is None:
            return None
        return tensor.with_inputs(*inputs, **{key: int(number) for key, number in numbers.items()})

    def of_inputs(self, tensor: Tensor) -> list[Tensor] | None:
        found = {}
        for x in sorted(tensor.inputs, key=lambda each: each.is_constant):  # constants are read only if need be
            if (integer := self(x) if x.is_float else x) is None:
                return None
            found[x] = integer
        return [found[x] for x in tensor.inputs]

    def quotient(self, x: Tensor) -> list[Tensor] | None:
        """The dividend and the divisor, if `x` divides whole numbers."""
        if x.op == "Mul" and (factor := x.inputs[1].scalar) and _all_whole(np.array(1 / factor)):
            dividend = self(x.inputs[0])
            return None if dividend is None else [dividend, x.graph.constant(1 / factor, INT32)]
        return self.of_inputs(x) if x.op == "Div" and is_wide_float(x) else None


def _all_whole(values: Array) -> bool:
    return bool(np.all((np.abs(values) <= EXACT_IN_FLOAT32) & (values == np.rint(values))))


def rules(integers: Integers, bounds: Bounds) -> Rules:
    found = Rules()

    def beyond_fp16(*tensors: Tensor) -> bool:
        return any(bounds.magnitude(x) > EXACT_IN_FP16 for x in tensors)

    @found("Cast", "Floor", "Ceil")
    def round_in_integers(y: Tensor) -> Tensor | None:
        x = y.inputs[0]
        if not x.is_float or (y.op == "Cast" and y.is_float):
            return None
        if (whole := integers(x)) is not None:
            return whole.cast(y.dtype)
        if y.dtype == BOOL or (quotient := integers.quotient(x)) is None:
            return None
        a, b = quotient
        result = a / b if y.op == "Cast" else floor_divide(a, b) if y.op == "Floor" else -floor_divide(-a, b)
        return result.cast(y.dtype) if result.shape == y.shape else None

    @found(*COMPARISONS)
    def compare_in_integers(y: Tensor) -> Tensor | None:
        if not y.inputs[0].is_float:
            return None
        inputs = integers.of_inputs(y) or _doubled(y, integers)
        return y.with_inputs(*inputs) if inputs and beyond_fp16(*inputs) else None

    @found("ArgMax", "ArgMin", "TopK")
    def order_in_integers(y: Tensor) -> Tensor | None:
        whole = integers(y.inputs[0])
        return y.with_inputs(whole) if whole is not None and beyond_fp16(whole) else None

    @found("Sub", "Add", "Rem")
    def cancel_in_integers(y: Tensor) -> Tensor | None:
        """A small difference of large numbers, such as that of two positions."""
        numbers = [abs(number) for x in y.inputs if (number := x.scalar) is not None]
        small = min(numbers, default=0 if y.op == "Add" else EXACT_IN_FLOAT32) <= EXACT_IN_FP16
        if not is_wide_float(y) or (small and y.op != "Rem"):
            return None
        inputs = integers.of_inputs(y)
        if inputs is None or not (y.op == "Rem" or all(map(beyond_fp16, inputs))):
            return None
        return y.with_inputs(*inputs).cast(y.dtype)

    @found("CastOut")
    def give_exact_output(output: Tensor) -> None:
        x = output.inputs[0]
        whole = None if x.is_constant else integers(x)
        if whole is not None and beyond_fp16(whole) and (exact := whole.cast(x.dtype)) is not x:
            output.graph.replace(x, exact, [output])

    return found


def _doubled(comparison: Tensor, integers: Integers) -> list[Tensor] | None:
    """Beside whole numbers any fraction compares as a half does, and twice that is whole."""
    inputs = []
    for x in sorted(comparison.inputs, key=lambda each: each.is_constant):
        whole = integers(x.apply("Floor") + x.apply("Ceil") if x.is_constant else x)
        if whole is None:
            return None
        inputs.append(whole if x.is_constant else whole * 2)
    return inputs[::-1] if comparison.inputs[0].is_constant else inputs
