"""Types of fewer bits than those that the HTP computes in: their results wrap or round as ONNX has it."""

import numpy as np

from qnnconv.graph import DType, Tensor
from qnnconv.graph import functions as fn
from qnnconv.graph.integers import bits_of, integer_range, is_narrow
from qnnconv.graph.ranges import Bounds
from qnnconv.graph.rewrite import Rules
from qnnconv.graph.types import INT32

_ARITHMETIC = ("Add", "Sub", "Mul", "Div", "Rem", "Pow", "Neg", "Abs", "Prelu", "MatMul")
_SUMS = ("ReduceSum", "ReduceMean", "CumSum", "ScatterRows")


def rules(bounds: Bounds) -> Rules:
    found = Rules()

    def wrapped(x: Tensor, dtype: DType) -> Tensor:
        least, most = integer_range(dtype)
        period, (low, high) = most - least + 1, bounds(x)
        if low < least - period or high > most + period:
            x = x.apply("Rem", period)
        if high > most:
            x = fn.where(x > most, x - period, x)
        return fn.where(x < least, x + period, x) if low < least else x

    @found(*_ARITHMETIC, *_SUMS)
    def wrap_narrow_arithmetic(y: Tensor) -> Tensor | None:
        """f(int8) -> Cast(f(int32) mod 256). The HTP would saturate where ONNX wraps."""
        if not is_narrow(y.dtype):
            return None
        inputs = [x.cast(INT32) for x in y.inputs]
        if y.dtype == np.uint16 and y.op == "Mul":  # the signed product has the same low bits, and fits int32
            inputs = [wrapped(x, np.dtype(np.int16)) for x in inputs]
        return wrapped(y.with_inputs(*inputs), y.dtype).cast(y.dtype)

    @found("Cast")
    def cast_to_narrow_type(cast: Tensor) -> Tensor | None:
        """Cast(x, int8) -> Cast(x mod 256, int8), and Cast(x, float8) -> x rounded to its values."""
        if is_narrow(cast.dtype):
            return wrapped(cast.inputs[0].cast(INT32), cast.dtype).cast(cast.dtype)
        if cast.is_float and bits_of(cast.dtype) < 16:
            return _rounded(cast.inputs[0].cast(np.float32), cast.dtype)
        return None

    return found


def _rounded(x: Tensor, dtype: DType) -> Tensor:
    """To the nearest value of a float type of 8 bits or fewer, all of which fp16 holds."""
    import ml_dtypes

    info = ml_dtypes.finfo(dtype)
    size = x.apply("Abs")
    # Steps to the unit are powers of two, by which the HTP multiplies exactly. fp16 lacks the largest ones.
    boost = 2.0 ** max(info.nmant - info.minexp - 14, 0)
    finest = fn.full(x, (), 2.0 ** (info.nmant - info.minexp) / boost)
    scale, step = finest, 1 / finest
    for exponent in range(info.minexp + 1, info.maxexp):
        reached, per_unit = size >= 2.0**exponent, 2.0 ** (info.nmant - exponent) / boost
        scale, step = fn.where(reached, per_unit, scale), fn.where(reached, 1 / per_unit, step)
    return (x * scale * boost).apply("Round") * (1 / boost) * step
