"""Float arithmetic on provably whole numbers, done in int32 where something exact depends on it."""

import functools
import math
from collections.abc import Callable, Mapping

import numpy as np

from qnnconv.graph import Array, Graph, Tensor, Trait
from qnnconv.graph import functions as fn
from qnnconv.graph.analysis import propagate
from qnnconv.graph.exact_formulas import ExactFormulas
from qnnconv.graph.integers import EXACT_IN_FLOAT32, EXACT_IN_FP16, INT32_MAX, floor_divide
from qnnconv.graph.ops import ops_with
from qnnconv.graph.ranges import Bounds, Interval, stated_bounds
from qnnconv.graph.rewrite import Rules
from qnnconv.graph.types import BOOL, FLOAT32, INT64

_MAX_CONSTANT = 2**20  # elements; a larger one is a weight, and is not read
_MAX_STEPS = 2**15 - 1  # either way from zero, in 16 bits

_DIVISIONS = {"Cast": lambda a, b: a / b, "Floor": floor_divide, "Ceil": lambda a, b: -floor_divide(-a, b)}
KEEP_WHOLE = ops_with(
    Trait.RESHUFFLE, Trait.INDEXED, "Concat", "Pad", "Add", "Sub", "Mul", "Rem", "Neg", "Abs", "Sign", "Max", "Min",
    "Relu", "Clip", "Select", "Floor", "Ceil", "Round", "ReduceSum", "ReduceMax", "ReduceMin", "CumSum",
)  # fmt: skip


def is_wide_float(x: Tensor) -> bool:
    return x.dtype.kind == "f" and x.dtype.itemsize >= 4


class Integers:
    """For a float tensor whose values are provably whole, the same values computed in integers.

    They are int64, so that legalization sees to products that pass 32 bits. With `takes_rounded`, the results of Floor,
    Ceil and Round count too, although fp16 computed them.
    """

    def __init__(self, takes_rounded: bool = False) -> None:
        self._takes_rounded = takes_rounded
        self.sizes = Bounds()  # to decide by, not to rely on
        self._known: dict[Tensor, Tensor | None] = {}

    def __call__(self, tensor: Tensor) -> Tensor | None:
        return propagate(tensor, self._known, self._derive, self._sources)

    def _sources(self, tensor: Tensor) -> list[Tensor]:
        follows = is_wide_float(tensor) and (tensor.op in KEEP_WHOLE or tensor.op == "Cast")
        return [x for x in tensor.inputs if follows and x.is_float and not x.is_constant]

    def _derive(self, tensor: Tensor) -> Tensor | None:
        if not is_wide_float(tensor):
            return None
        if tensor.is_constant:
            return tensor.cast(INT64) if tensor.size <= _MAX_CONSTANT and _all_whole(tensor.value) else None
        if tensor.op == "Cast":
            return self(source) if (source := tensor.inputs[0]).is_float else source.cast(INT64)
        numbers = {key: number for key, number in tensor.params.items() if isinstance(number, float)}
        if tensor.op not in KEEP_WHOLE or not _all_whole(np.array(list(numbers.values()))):
            return None
        if (inputs := self.of_inputs(tensor)) is None:
            return self._rounded(tensor)
        return tensor.with_inputs(*inputs, **{key: int(number) for key, number in numbers.items()})

    def _rounded(self, tensor: Tensor) -> Tensor | None:
        if not (self._takes_rounded and tensor.op in ("Floor", "Ceil", "Round")):
            return None
        # If it were larger, fp16 would have rounded it already. Only what grows from it can gain from integers.
        self.sizes.assume(whole := tensor.cast(INT64), (-EXACT_IN_FP16 // 2, EXACT_IN_FP16 // 2))
        return whole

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
            return None if dividend is None else [dividend, x.graph.constant(1 / factor, INT64)]
        return self.of_inputs(x) if x.op == "Div" and is_wide_float(x) else None


def _all_whole(values: Array) -> bool:
    return bool(np.all((np.abs(values) <= EXACT_IN_FLOAT32) & (values == np.rint(values))))


def rules(unrounded: Integers, integers: Integers, ranges: Callable[[], Mapping[str, Interval]]) -> Rules:
    """`integers` takes the results of rounding for whole, and `unrounded` does not."""
    found = Rules()

    def beyond_fp16(*tensors: Tensor) -> bool:
        return any(integers.sizes.magnitude(x) > EXACT_IN_FP16 for x in tensors)

    @functools.cache
    def stated(graph: Graph) -> Bounds:
        return stated_bounds(graph, ranges(), unknown=1)

    def fit(*tensors: Tensor) -> bool:
        """Whether int32 holds them, as far as anything tells the size of the inputs."""
        return all(stated(x.graph).magnitude(x) <= INT32_MAX + 1 for x in tensors)

    @found("Cast", "Floor", "Ceil")
    def round_in_integers(y: Tensor) -> Tensor | None:
        """Floor(Cast(n)) -> Cast(n), and Floor(Cast(a) / Cast(b)) -> Cast(a // b). Likewise Ceil, and a Cast back."""
        x = y.inputs[0]
        if not x.is_float or (y.op == "Cast" and y.is_float):
            return None
        if (whole := integers(x)) is not None:
            if y.is_float and not fit(whole):
                return x
            return whole.cast(y.dtype) if beyond_fp16(whole) or unrounded(x) is not None else None
        if y.dtype == BOOL or (quotient := integers.quotient(x)) is None:
            return None
        result = _DIVISIONS[y.op](*quotient)
        return result.cast(y.dtype) if result.shape == y.shape and (not y.is_float or fit(result)) else None

    @found(Trait.COMPARISON)
    def compare_in_integers(y: Tensor) -> Tensor | None:
        """Cast(a) < Cast(b) -> a < b, for any comparison of integers that fp16 could round."""
        if not y.inputs[0].is_float:
            return None
        inputs = integers.of_inputs(y) or _doubled(y, integers)
        return y.with_inputs(*inputs) if inputs and beyond_fp16(*inputs) and fit(*inputs) else None

    @found(Trait.SEARCH)
    def order_in_integers(y: Tensor) -> Tensor | None:
        """ArgMax(Cast(n)) -> ArgMax(n), for any search among integers that fp16 could round."""
        whole = integers(y.inputs[0])
        return y.with_inputs(whole) if whole is not None and beyond_fp16(whole) and fit(whole) else None

    @found("Sub", "Add", "Rem")
    def cancel_in_integers(y: Tensor) -> Tensor | None:
        """Cast(a) - Cast(b) -> Cast(a - b). Large numbers, such as two positions, may have a small difference."""
        scalars = [abs(x.scalar) for x in y.inputs if x.scalar is not None]
        may_cancel = min(scalars) > EXACT_IN_FP16 if scalars else y.op == "Sub"
        if not is_wide_float(y) or not (may_cancel or y.op == "Rem"):
            return None
        inputs = integers.of_inputs(y)
        if inputs is None or not (y.op == "Rem" or all(map(beyond_fp16, inputs))):
            return None
        result = y.with_inputs(*inputs)
        return result.cast(y.dtype) if (fit(result) if y.op == "Rem" else fit(result, *inputs)) else None

    @found("CastOut")
    def give_exact_output(output: Tensor) -> None:
        """f(Cast(n)) -> Cast(f(n)) at an output, since a Cast from int32 to a float32 output skips fp16."""
        x = output.inputs[0]
        whole = None if x.is_constant else integers(x)
        if whole is None or not beyond_fp16(whole):
            return
        exact = whole.cast(x.dtype) if fit(whole) else _in_steps(output, stated(x.graph).magnitude(whole))
        if exact is not None and exact is not x:
            output.graph.replace(x, exact, [output])

    return found


def _in_steps(output: Tensor, reach: float) -> Tensor | None:
    """An output beyond int32, as 16 bits times a power of two. No finer route leads to such a float32."""
    exact = ExactFormulas()(output.inputs[0], 1)
    if exact.has_floats or output.dtype != FLOAT32 or reach >= 2**62:
        return None
    step = 2 ** math.ceil(math.log2(reach / _MAX_STEPS))
    steps = fn.clip(exact.scaled(1 / step).shifted(0.5).floor(), -_MAX_STEPS, _MAX_STEPS)
    output.graph.notes.append(f"output {output.name!r} passes 32 bits, and so comes in steps of {step:,}")
    return fn.broadcast_to(steps, output.shape).apply("OutputWindow", step=step)


def _doubled(comparison: Tensor, integers: Integers) -> list[Tensor] | None:
    """Whole operands for comparing integers with fractions: n < 2.3 is n < 2.5, which is 2 * n < 5."""
    inputs = []
    for x in sorted(comparison.inputs, key=lambda each: each.is_constant):
        whole = integers(x.apply("Floor") + x.apply("Ceil") if x.is_constant else x)
        if whole is None:
            return None
        inputs.append(whole if x.is_constant else whole * 2)
    return inputs[::-1] if comparison.inputs[0].is_constant else inputs
