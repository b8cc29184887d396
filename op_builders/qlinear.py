"""The operator forms of quantization: each is a float op between dequantizing and quantizing."""

from typing import Any

import numpy as np

from op_builders.fused import FusedBuilder, Maybe
from op_builders.quantize_linear import dequantize, quantize
from qnnconv.frontend.builder import OpBuilder, register
from qnnconv.graph import Tensor
from qnnconv.graph import functions as fn
from qnnconv.graph.types import FLOAT32

MICROSOFT = "com.microsoft"


def _sums_to_real(bias: Tensor, x_scale: Tensor, w_scale: Tensor) -> Tensor:
    return bias.cast(FLOAT32) * (x_scale.cast(FLOAT32) * w_scale.cast(FLOAT32)).reshape((w_scale.size,))


@register("QLinearConv")
@register("QLinearConv", domain=MICROSOFT)
class QLinearConvBuilder(FusedBuilder):
    def build(
        self, x: Tensor, x_scale: Tensor, x_zero: Tensor, w: Tensor, w_scale: Tensor, w_zero: Tensor,
        y_scale: Tensor, y_zero: Tensor, bias: Maybe = None, **attributes: Any,
    ) -> Tensor:  # fmt: skip
        offsets = None if bias is None else _sums_to_real(bias, x_scale, w_scale)
        real, filters = dequantize(x, x_scale, x_zero), dequantize(w, w_scale, w_zero, 0)
        return quantize(self.on_image("Conv", real, filters, offsets, **attributes), y_scale, y_zero)


@register("QLinearMatMul")
class QLinearMatMulBuilder(OpBuilder):
    def build(
        self, a: Tensor, a_scale: Tensor, a_zero: Tensor, b: Tensor, b_scale: Tensor, b_zero: Tensor,
        y_scale: Tensor, y_zero: Tensor,
    ) -> Tensor:  # fmt: skip
        y = fn.matmul(dequantize(a, a_scale, a_zero, -2), dequantize(b, b_scale, b_zero, -1))
        return quantize(y, y_scale, y_zero, -2)


@register("QGemm", domain=MICROSOFT)
class QGemmBuilder(OpBuilder):
    def build(
        self, a: Tensor, a_scale: Tensor, a_zero: Tensor, b: Tensor, b_scale: Tensor, b_zero: Tensor,
        c: Maybe = None, y_scale: Maybe = None, y_zero: Maybe = None, *,
        alpha: float = 1, transA: int = 0, transB: int = 0,
    ) -> Any:  # fmt: skip
        left, right = dequantize(a, a_scale, a_zero), dequantize(b, b_scale, b_zero, 0 if transB else 1)
        bias = None if c is None else _sums_to_real(c, a_scale, b_scale)
        y = self.call("Gemm", left, right, bias, alpha=alpha, beta=alpha, transA=transA, transB=transB)
        return y if y_scale is None else quantize(y, y_scale, y_zero, dtype=a.dtype)


@register("QLinearAdd", "QLinearMul", domain=MICROSOFT)
class QLinearBinaryBuilder(OpBuilder):
    def build(
        self, a: Tensor, a_scale: Tensor, a_zero: Maybe, b: Tensor, b_scale: Tensor, b_zero: Maybe,
        y_scale: Tensor, y_zero: Maybe = None,
    ) -> Tensor:  # fmt: skip
        y = dequantize(a, a_scale, a_zero).apply(_float_op(self), dequantize(b, b_scale, b_zero))
        return quantize(y, y_scale, y_zero, dtype=a.dtype)


@register("QLinearSigmoid", "QLinearLeakyRelu", "QLinearReduceMean", domain=MICROSOFT)
@register("QLinearAveragePool", "QLinearGlobalAveragePool", domain=MICROSOFT)
class QLinearUnaryBuilder(FusedBuilder):
    def build(
        self, x: Tensor, x_scale: Tensor, x_zero: Maybe, y_scale: Tensor, y_zero: Maybe = None,
        axes: list[int] | None = None, **attributes: Any,
    ) -> Tensor:  # fmt: skip
        others = [] if axes is None else [self.model.constant(axes, np.int64)]
        y = self.on_image(_float_op(self), dequantize(x, x_scale, x_zero), *others, **attributes)
        return quantize(y, y_scale, y_zero, dtype=x.dtype)


@register("QLinearSoftmax", domain=MICROSOFT)
class QLinearSoftmaxBuilder(OpBuilder):
    def build(
        self, x: Tensor, x_scale: Tensor, x_zero: Maybe, y_scale: Tensor, y_zero: Tensor, *,
        opset: int, axis: int = -1,
    ) -> Tensor:  # fmt: skip
        real, axis = dequantize(x, x_scale, x_zero), fn.axis_of(x, axis)
        rows = real if opset >= 13 else real.reshape((*x.shape[:axis], -1))
        return quantize(self.call("Softmax", rows, axis=axis).reshape(x.shape), y_scale, y_zero)


@register("QLinearConcat", domain=MICROSOFT)
class QLinearConcatBuilder(OpBuilder):
    def build(self, y_scale: Tensor, y_zero: Tensor, *triples: Tensor, axis: int) -> Tensor:
        parts = [dequantize(*each) for each in zip(triples[::3], triples[1::3], triples[2::3], strict=True)]
        return quantize(fn.concat(parts, axis), y_scale, y_zero)


@register("QLinearWhere", domain=MICROSOFT)
class QLinearWhereBuilder(OpBuilder):
    def build(
        self, condition: Tensor, a: Tensor, a_scale: Tensor, a_zero: Tensor, b: Tensor, b_scale: Tensor,
        b_zero: Tensor, y_scale: Tensor, y_zero: Tensor,
    ) -> Tensor:  # fmt: skip
        y = fn.where(condition, dequantize(a, a_scale, a_zero), dequantize(b, b_scale, b_zero))
        return quantize(y, y_scale, y_zero)


def _float_op(builder: OpBuilder) -> str:
    return builder.node.op_type.removeprefix("QLinear")
