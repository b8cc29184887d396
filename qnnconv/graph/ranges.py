"""The least and greatest values that integer tensors can hold."""

import math
from collections.abc import Iterable

import numpy as np

from qnnconv.graph import Tensor
from qnnconv.graph.analysis import Derived
from qnnconv.graph.integers import integer_range, is_narrow
from qnnconv.graph.ops import OPS, Kind
from qnnconv.graph.types import BOOL, INT32

Interval = tuple[float, float]


class Bounds(Derived[Interval]):
    """`unknown` is the magnitude taken for a wide integer that nothing limits, such as an int64 input."""

    def __init__(self, unknown: float = math.inf) -> None:
        super().__init__()
        self.unknown = unknown

    def magnitude(self, tensor: Tensor) -> float:
        return max(map(abs, self(tensor)))

    def sources(self, tensor: Tensor) -> Iterable[Tensor]:
        return (x for x in tensor.inputs if not x.is_float and tensor.dtype != BOOL)

    def derive(self, tensor: Tensor) -> Interval:
        if tensor.dtype == BOOL:
            return 0, 1
        low, high = self._of_op(tensor) or (-self.unknown, self.unknown)
        least, most = integer_range(tensor.dtype)
        if tensor.op == "Input" and least == 0:
            low = 0
        from_uint32 = tensor.op == "Cast" and tensor.inputs[0].dtype == np.uint32 and tensor.dtype == INT32
        wraps = is_narrow(tensor.dtype) or tensor.dtype == np.uint32 or from_uint32
        return (least, most) if wraps and (low < least or high > most) else (low, high)

    def _of_op(self, y: Tensor) -> Interval | None:
        if y.is_constant:
            value = y.value
            return (int(value.min()), int(value.max())) if y.size else (0, 0)
        if y.op in ("ArgMax", "ArgMin", "TopK"):
            return 0, y.inputs[0].shape[y.params.get("axis", -1)] - 1
        if not y.inputs or any(x.is_float for x in y.inputs):
            return integer_range(y.dtype) if is_narrow(y.dtype) else None
        first, last = self(y.inputs[0]), self(y.inputs[-1])
        match y.op:
            case "Add":
                return first[0] + last[0], first[1] + last[1]
            case "Sub":
                return first[0] - last[1], first[1] - last[0]
            case "Mul":
                return _product(first, last)
            case "Max" | "Min":
                choose = max if y.op == "Max" else min
                return choose(first[0], last[0]), choose(first[1], last[1])
            case "Div":
                return _quotient(first, last)
            case "Rem":
                most = max(self.magnitude(y.inputs[1]) - 1, 0)
                return max(min(first[0], 0), -most), min(max(first[1], 0), most)
            case "BitAnd" if last[0] >= 0:
                return 0, last[1]
            case "Neg":
                return -first[1], -first[0]
            case "Abs" | "Relu":
                return 0, self.magnitude(y.inputs[0])
            case "Sign":
                return -1, 1
            case "Select" | "Concat":
                return _union(map(self, y.inputs[y.op == "Select" :]))
            case "Pad":
                return _union([first, (y.params["pad_constant_value"],) * 2])
            case "ReduceSum":
                return _product(first, (y.inputs[0].size // y.size,) * 2)
            case "CumSum":
                return _product(first, (1, y.shape[y.params["axis"]]))
            case "MatMul":
                return _product(_product(first, last), (y.inputs[0].shape[-1],) * 2)
        keeps_values = y.op in ("Cast", "CastIn") or OPS[y.op].kind in (Kind.MOVEMENT, Kind.REDUCTION)
        return first if keeps_values else integer_range(y.dtype) if is_narrow(y.dtype) else None


def _union(intervals: Iterable[Interval]) -> Interval:
    ends = [end for interval in intervals for end in interval]
    return min(ends), max(ends)


def _product(a: Interval, b: Interval) -> Interval:
    corners = [float(x) * y if x and y else 0 for x in a for y in b]
    return min(corners), max(corners)


def _quotient(a: Interval, b: Interval) -> Interval:
    if b[0] > 0:
        return min(a[0], 0) / b[0], max(a[1], 0) / b[0]
    return _product(a, (0 if b[0] == 0 else -1, 1))
