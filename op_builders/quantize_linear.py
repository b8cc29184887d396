"""Quantizing and dequantizing: the two ops that the other quantized ones are made of."""

import math

import numpy as np

from qnnconv.frontend.builder import OpBuilder, register
from qnnconv.frontend.weights import element_type
from qnnconv.graph import Array, DType, Tensor
from qnnconv.graph import functions as fn
from qnnconv.graph.encoding import Encoding, spread
from qnnconv.graph.ops.definition import require, resized
from qnnconv.graph.types import FLOAT32, INT32, is_float
from qnnconv.passes.canonicalize.qdq_integers import cancel_codes

UINT8: DType = np.dtype(np.uint8)


def quantize(
    x: Tensor, scale: Tensor, zero_point: Tensor | None, axis: int = 1, block_size: int = 0, dtype: DType = UINT8
) -> Tensor:
    dtype = dtype if zero_point is None else zero_point.dtype
    x = x if x.is_float else x.cast(FLOAT32)
    scale, zero_point = _aligned(x, scale, zero_point, axis, block_size)
    encoding = _encoding(scale, zero_point, dtype)
    if encoding and x.is_constant:
        return x.graph.lazy_constant(x.shape, dtype, lambda: encoding.quantize(x.value, x.graph.rounding))
    if encoding and encoding.per_tensor and encoding.bits <= 16:
        return x.apply("FakeQuantize", encoding=encoding).apply("QuantizeLinear", encoding=encoding, dtype=dtype)
    steps = x / _spread(scale.cast(x.dtype), x)
    if is_float(dtype):
        return saturating_cast(steps, dtype)
    # The zero point is added in integers, which stay exact where fp16 would not.
    offsets = _spread(zero_point, x)
    low, high = Encoding(np.ones(()), np.zeros(()), *_width(dtype)).codes
    codes = fn.clip(steps, low - high, high - low).apply("Round").cast(INT32) + offsets.cast(INT32)
    return fn.clip(codes, low, high).cast(dtype)


def saturating_cast(x: Tensor, dtype: DType) -> Tensor:
    """To a narrow float type, whose largest value stands for all beyond it."""
    import ml_dtypes

    largest = float(ml_dtypes.finfo(dtype).max)
    return fn.clip(x, -largest, largest).cast(dtype)


def dequantize(
    codes: Tensor, scale: Tensor, zero_point: Tensor | None, axis: int = 1, block_size: int = 0, dtype: DType = FLOAT32
) -> Tensor:
    scale, zero_point = _aligned(codes, scale, zero_point, axis, block_size)
    if codes.is_constant and scale.is_constant and zero_point.is_constant:
        return weights_from_codes(codes, scale.value, zero_point.value, dtype)
    if codes.op == "DynamicQuantizeLinear" and (scale, zero_point) == (codes.inputs[1], codes.inputs[2].cast(UINT8)):
        return codes.inputs[0]  # the unrounded values, as in passes/canonicalize/dynamic_quantization.py
    encoding = _encoding(scale, zero_point, codes.dtype)
    if encoding and encoding.per_tensor and encoding.bits <= 16:
        real = codes.apply("DequantizeLinear", encoding=encoding, dtype=dtype)
        return real if (cancelled := cancel_codes(real)) is None else cancelled
    exact = dtype if codes.is_float else INT32
    return (codes.cast(exact) - _spread(zero_point.cast(exact), codes)).cast(dtype) * _spread(scale.cast(dtype), codes)


def weights_from_codes(codes: Tensor, scale: Array, zero_point: Array, dtype: DType, bits: int = 0) -> Tensor:
    """A constant that remembers its encoding. `scale` and `zero_point` are shaped as an Encoding's."""
    require(np.isfinite(scale).all(), "one of its scales is not finite")
    scale = scale.astype(np.float32, copy=False)

    def load() -> Array:
        steps: Array = codes.value.astype(np.float32 if codes.dtype.itemsize < 4 else np.float64)
        steps -= spread(zero_point, codes.shape).astype(np.float32)
        steps *= spread(scale, codes.shape)
        return _as_written(steps) if codes.size == 1 else steps

    weights = codes.graph.lazy_constant(codes.shape, dtype, load)
    usable = scale.size > 1 or scale.item() >= 0
    if usable and not codes.is_float and (zero_point.dtype.kind != "f" or (zero_point == np.rint(zero_point)).all()):
        width, signed = _width(codes.dtype)
        weights.encoding = Encoding(np.where(scale == 0, 1, scale), zero_point, bits or width, signed)
    return weights


def _as_written(number: Array) -> Array:
    """A quantized 2 comes back as 1.9999999, which no pattern would match."""
    short = float(f"{number.item():.4g}")
    return np.full_like(number, short) if math.isclose(short, number.item(), rel_tol=3e-7) else number


def _width(dtype: DType) -> tuple[int, bool]:
    """The bits of an integer type, and whether it is signed. numpy itself knows none below 8 bits."""
    kind, _, bits = dtype.name.partition("int")
    require(bits.isdecimal(), f"{dtype} is no type for codes")
    return int(bits), kind != "u"


def _encoding(scale: Tensor, zero_point: Tensor, dtype: DType) -> Encoding | None:
    if is_float(dtype) or not (scale.is_constant and zero_point.is_constant):
        return None
    require(np.isfinite(scale.value).all() and scale.value.all(), "one of its scales is zero, or not finite")
    return Encoding(scale.value, zero_point.value, *_width(dtype)) if (scale.value > 0).all() else None


def _aligned(x: Tensor, scale: Tensor, zero_point: Tensor | None, axis: int, block_size: int) -> tuple[Tensor, Tensor]:
    """The scale and the zero point, shaped as an Encoding's."""

    def align(numbers: Tensor) -> Tensor:
        if numbers.size == 1:
            return numbers.reshape(())
        at = fn.axis_of(x, axis)
        if not block_size:
            fits = numbers.size == x.shape[at] or numbers.rank == x.rank > 1
            require(fits, f"{numbers.size} scales or zero points do not fit axis {axis} of {list(x.shape)}")
            return numbers.reshape(resized((1,) * x.rank, at, -1)) if numbers.rank == 1 else numbers
        fits = numbers.shape == resized(x.shape, at, -(-x.shape[at] // block_size))
        require(fits, f"scales of shape {list(numbers.shape)} do not fit {list(x.shape)} in blocks of {block_size}")
        even = math.gcd(block_size, x.shape[at])  # the last block may be short
        return fn.take(numbers, (np.arange(0, x.shape[at], even) // block_size).tolist(), at)

    return align(scale), x.graph.constant(0, INT32) if zero_point is None else align(zero_point)


def _spread(blocks: Tensor, x: Tensor) -> Tensor:
    for axis, (count, size) in enumerate(zip(blocks.shape, x.shape)):
        if 1 < count < size:
            blocks = fn.take(blocks, (np.arange(size) // (size // count)).tolist(), axis)
    return blocks


@register("QuantizeLinear")
@register("QuantizeLinear", domain="com.microsoft")
class QuantizeLinearBuilder(OpBuilder):
    """An activation with a scale per axis or block, or one given at run time, is quantized in fp16 arithmetic."""

    def build(
        self, x: Tensor, scale: Tensor, zero_point: Tensor | None = None, *,
        axis: int = 1, block_size: int = 0, output_dtype: int = 0, saturate: int = 1, precision: int = 0,
    ) -> Tensor:  # fmt: skip
        return quantize(x, scale, zero_point, axis, block_size, element_type(output_dtype) if output_dtype else UINT8)


@register("DequantizeLinear")
@register("DequantizeLinear", domain="com.microsoft")
class DequantizeLinearBuilder(OpBuilder):
    def build(
        self, codes: Tensor, scale: Tensor, zero_point: Tensor | None = None, *,
        axis: int = 1, block_size: int = 0, output_dtype: int = 0,
    ) -> Tensor:  # fmt: skip
        own = scale.dtype if scale.dtype.itemsize > 1 else FLOAT32
        dtype = element_type(output_dtype) if output_dtype else own
        return dequantize(codes, scale, zero_point, axis, block_size, dtype)
