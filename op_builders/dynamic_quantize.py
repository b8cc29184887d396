"""Integer products, and the quantization at run time that usually feeds them."""

from typing import Any

import numpy as np

from op_builders.fused import Maybe, total
from op_builders.quantize_linear import UINT8, dequantize
from qnnconv.frontend.builder import OpBuilder, builders, register
from qnnconv.graph import Tensor
from qnnconv.graph import functions as fn
from qnnconv.graph.encoding import Encoding
from qnnconv.graph.types import INT32


@register("DynamicQuantizeLinear")
class DynamicQuantizeLinearBuilder(OpBuilder):
    """Where it only feeds integer products that are scaled back, those run in fp16 on the unrounded values."""

    def build(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        low = fn.reduce("ReduceMin", x, range(x.rank), keep=False).apply("Min", 0)
        high = fn.reduce("ReduceMax", x, range(x.rank), keep=False).apply("Max", 0)
        span = high - low
        span = fn.where(span.apply("Equal", 0), 255, span)  # ONNX gives zeros a scale of 1
        scale, zero_point = span / 255, (-low / span * 255).apply("Round").cast(INT32)
        return x.apply("DynamicQuantizeLinear", scale, zero_point, span, dtype=UINT8), scale, zero_point.cast(UINT8)


def centred(codes: Tensor, zero_point: Maybe, axis: int) -> Tensor:
    """The codes less their zero point, in 32 bits. Weights remember how few bits they need."""
    if zero_point is not None and zero_point.rank == 1 and zero_point.size > 1:
        zero_point = zero_point.reshape((-1,) + (1,) * (codes.rank - 1 - fn.axis_of(codes, axis)))
    if not (codes.is_constant and (zero_point is None or zero_point.is_constant)):
        return codes.cast(INT32) if zero_point is None else codes.cast(INT32) - zero_point.cast(INT32)
    zero = np.zeros((), np.int32) if zero_point is None else zero_point.value.astype(np.int32)
    zero = zero.reshape((1,) * (codes.rank - zero.ndim) + zero.shape)
    steps = codes.graph.lazy_constant(codes.shape, INT32, lambda: codes.value - zero)
    steps.encoding = Encoding(np.ones(()), zero, codes.dtype.itemsize * 8, codes.dtype.kind == "i")
    return steps


@register("MatMulInteger")
@register("MatMulInteger16", domain="com.microsoft")
class MatMulIntegerBuilder(OpBuilder):
    """Exact in 32 bits, and slow, unless the sums are scaled straight back to floats."""

    def build(self, a: Tensor, b: Tensor, a_zero: Maybe = None, b_zero: Maybe = None) -> Tensor:
        return fn.matmul(centred(a, a_zero, -2), centred(b, b_zero, -1))


@register("ConvInteger")
class ConvIntegerBuilder(OpBuilder):
    """Exact in 32 bits, and slow, unless the sums are scaled straight back to floats."""

    def build(self, x: Tensor, w: Tensor, x_zero: Maybe = None, w_zero: Maybe = None, **attributes: Any) -> Any:
        return self.call("Conv", centred(x, x_zero, 1), centred(w, w_zero, 0), **attributes)


@register("MatMulIntegerToFloat", domain="com.microsoft")
class MatMulIntegerToFloatBuilder(OpBuilder):
    def build(
        self, a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor,
        a_zero: Maybe = None, b_zero: Maybe = None, bias: Maybe = None,
    ) -> Tensor:  # fmt: skip
        x = dequantize(a, a_scale, a_zero, -2, dtype=a_scale.dtype)
        return total(fn.matmul(x, dequantize(b, b_scale, b_zero, -1, dtype=a_scale.dtype)), bias)


@register("DynamicQuantizeMatMul", domain="com.microsoft")
class DynamicQuantizeMatMulBuilder(OpBuilder):
    """Runs in fp16, on the unrounded input."""

    def build(self, a: Tensor, b: Tensor, b_scale: Tensor, b_zero: Maybe = None, bias: Maybe = None) -> Tensor:
        return total(fn.matmul(a, dequantize(b, b_scale, b_zero, -1, dtype=a.dtype)), bias)


@register("DynamicQuantizeLSTM", domain="com.microsoft")
class DynamicQuantizeLstmBuilder(OpBuilder):
    """Runs in fp16, on the unrounded input."""

    def build(self, x: Tensor, w: Tensor, r: Tensor, *others: Any, **attributes: Any) -> Any:
        def restored(codes: Tensor, scale: Tensor, zero_point: Tensor) -> Tensor:
            shape = (codes.shape[0], 1, -1)  # by direction, and perhaps by column
            return dequantize(codes, scale.reshape(shape), zero_point.reshape(shape)).transpose((0, 2, 1))

        weights = restored(w, *others[5:7]), restored(r, *others[7:9])
        return self.call("LSTM", x, *weights, *others[:5], outputs=3, **attributes)


@register("QAttention", domain="com.microsoft")
class QAttentionBuilder(OpBuilder):
    """As Attention, in fp16."""

    def build(
        self, x: Tensor, w: Tensor, bias: Tensor, x_scale: Tensor, w_scale: Tensor, mask: Maybe = None,
        x_zero: Maybe = None, w_zero: Maybe = None, past: Maybe = None, **attributes: Any,
    ) -> Any:  # fmt: skip
        real = dequantize(x, x_scale, x_zero, dtype=bias.dtype)
        weights = dequantize(w, w_scale, w_zero, dtype=bias.dtype)
        attention = builders()["com.microsoft", "Attention"](self.scope, self.node, self.opset)
        return attention.build(real, weights, bias, mask, past, **attributes)


@register("QEmbedLayerNormalization", domain="com.microsoft")
class QEmbedLayerNormalizationBuilder(OpBuilder):
    def build(self, ids: Tensor, segment_ids: Maybe, *others: Any, **attributes: Any) -> Any:
        tables, mask, scales, zeros = others[:5], others[5], others[6:11], others[11:]
        real = [None if each[0] is None else dequantize(*each) for each in zip(tables, scales, zeros, strict=True)]
        embedding = builders()["com.microsoft", "EmbedLayerNormalization"](self.scope, self.node, self.opset)
        return embedding.build(ids, segment_ids, *real, mask, **attributes)
