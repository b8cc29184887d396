"""Matrix products."""

from qnnconv.frontend.builder import OpBuilder, register
from qnnconv.graph import Tensor
from qnnconv.graph import functions as fn
from qnnconv.graph.types import FLOAT32


@register("MatMul")
class MatMulBuilder(OpBuilder):
    def build(self, a: Tensor, b: Tensor) -> Tensor:
        return fn.matmul(a, b)


@register("Gemm")
class GemmBuilder(OpBuilder):
    def build(
        self,
        a: Tensor,
        b: Tensor,
        c: Tensor | None = None,
        *,
        alpha: float = 1,
        beta: float = 1,
        transA: int = 0,
        transB: int = 0,
    ) -> Tensor:
        self.require(b.rank == 2, f"its second input, of shape {list(b.shape)}, is no matrix")
        y = fn.matmul(fn.move_axis(a, -1, -2) if transA and a.rank > 1 else a, b.transpose((1, 0)) if transB else b)
        if not y.is_float and (alpha % 1 or beta % 1):  # the factors are floats, and only the result is truncated
            scaled = y.cast(FLOAT32) * alpha
            return (scaled if c is None else scaled + c.cast(FLOAT32) * beta).cast(y.dtype)
        y = y if alpha == 1 else y * alpha
        return y if c is None or beta == 0 else y + (c if beta == 1 else c * beta)
