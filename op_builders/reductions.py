"""Reductions, and running totals."""

import math
from collections.abc import Sequence

from op_builders.shapes import Ints
from qnnconv.frontend.builder import OpBuilder, register
from qnnconv.graph import Tensor
from qnnconv.graph import functions as fn
from qnnconv.graph.integers import integer_range
from qnnconv.graph.types import BOOL, FLOAT32


@register("ReduceSum", "ReduceMean", "ReduceMax", "ReduceMin", "ReduceProd", "ReduceSumSquare")
@register("ReduceL1", "ReduceL2", "ReduceLogSum", "ReduceLogSumExp")
class ReduceBuilder(OpBuilder):
    """The axes must be constant."""

    def build(self, x: Tensor, axes: Ints | None = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0) -> Tensor:
        given = [] if axes is None else self.ints(axes, "list of axes")
        chosen = sorted({fn.axis_of(x, axis) for axis in given or range(0 if noop_with_empty_axes else x.rank)})
        if x.size:
            y = _reduce(self.node.op_type, x, chosen).cast(x.dtype)
        else:
            shape = [1 if axis in chosen else size for axis, size in enumerate(x.shape)]
            y = fn.full(x, shape, _of_nothing(self.node.op_type, x))
        return y if keepdims else fn.squeeze(y, chosen)


def _reduce(op: str, x: Tensor, axes: Sequence[int]) -> Tensor:
    def total(terms: Tensor) -> Tensor:
        return fn.reduce("ReduceSum", terms, axes)

    def real(y: Tensor) -> Tensor:
        return y if y.is_float else y.cast(FLOAT32)

    match op:
        case "ReduceL1":
            return total(x.apply("Abs"))
        case "ReduceSumSquare":
            return total(x * x)
        case "ReduceL2":
            return real(total(x * x)).apply("Sqrt")
        case "ReduceLogSum":
            return real(total(x)).apply("Log")
        case "ReduceLogSumExp":
            peak = fn.reduce("ReduceMax", x := real(x), axes)
            below = fn.where(x < peak, x - peak, 0)  # and not NaN where both are infinite
            share = math.ceil(x.size / peak.size / 2**15)  # so that the sum of very many terms stays within fp16
            return peak + (total(below.apply("Exp") / share).apply("Log") + math.log(share))
        case "ReduceProd":
            for axis in axes:
                x = _product(x, axis)
            return x
    return fn.reduce(op, x, axes)


def _product(x: Tensor, axis: int) -> Tensor:
    while half := x.shape[axis] // 2:
        first, second, odd = fn.split(x, axis, [half, half, x.shape[axis] % 2])
        x = fn.concat([first * second, odd], axis)
    return x


def _of_nothing(op: str, x: Tensor) -> float:
    least, most = (-math.inf, math.inf) if x.is_float else (0, 1) if x.dtype == BOOL else integer_range(x.dtype)
    results = {"ReduceProd": 1, "ReduceMin": most, "ReduceMax": least, "ReduceLogSum": least, "ReduceLogSumExp": least}
    return results.get(op, 0)


@register("CumSum", "CumProd")
class RunningBuilder(OpBuilder):
    """The axis must be constant."""

    def build(self, x: Tensor, axis: Tensor, *, exclusive: int = 0, reverse: int = 0) -> Tensor:
        (along,) = (fn.axis_of(x, each) for each in self.ints(axis, "axis"))
        sums = self.node.op_type == "CumSum"
        x = fn.flip(x, along) if reverse else x
        if exclusive and x.size:
            x = fn.pad_axis(x, along, 1, -1, 0 if sums else 1)
        y = x.apply("CumSum", axis=along) if sums else fn.scan(x, along, Tensor.__mul__)
        return fn.flip(y, along) if reverse else y


@register("LogCumSumExp")
class LogCumSumExpBuilder(OpBuilder):
    def build(self, x: Tensor, *, axis: int = 0) -> Tensor:
        def log_add_exp(a: Tensor, b: Tensor) -> Tensor:
            high, low = a.apply("Max", b), a.apply("Min", b)
            return high + fn.where(low < high, low - high, 0).apply("Softplus")

        return fn.scan(x, fn.axis_of(x, axis), log_add_exp)
