"""Changes of type."""

from op_builders.quantize_linear import saturating_cast
from qnnconv.errors import Refusal
from qnnconv.frontend.builder import OpBuilder, register
from qnnconv.frontend.weights import element_type
from qnnconv.graph import DType, Tensor
from qnnconv.graph.integers import bits_of
from qnnconv.graph.types import FLOAT32, is_float


def _convert(x: Tensor, dtype: DType, saturate: int) -> Tensor:
    if x.dtype == dtype:
        return x
    if "O" in (x.dtype.kind, dtype.kind):
        raise Refusal("it converts strings, which the HTP has no type for", "Use --cpu-fallback")
    if "e8m0" in dtype.name:
        raise Refusal(f"{dtype} has a wider range than the fp16 that the HTP computes in", "Use --cpu-fallback")
    saturates = is_float(dtype) and bits_of(dtype) < (16 if saturate else 8)
    return saturating_cast(x.cast(FLOAT32), dtype) if saturates else x.cast(dtype)


@register("Cast")
class CastBuilder(OpBuilder):
    """Not from or to strings, nor to float8e8m0."""

    def build(self, x: Tensor, *, to: int, saturate: int = 1, round_mode: str = "up") -> Tensor:
        return _convert(x, element_type(to), saturate)


@register("CastLike")
class CastLikeBuilder(OpBuilder):
    """Not from or to strings, nor to float8e8m0."""

    def build(self, x: Tensor, like: Tensor, *, saturate: int = 1, round_mode: str = "up") -> Tensor:
        return _convert(x, like.dtype, saturate)


@register("BitCast")
class BitCastBuilder(OpBuilder):
    """Between integer types, unless the input is constant."""

    def build(self, x: Tensor, *, to: int) -> Tensor:
        dtype = element_type(to)
        self.require(x.dtype.itemsize == dtype.itemsize, f"{x.dtype} and {dtype} differ in width")
        if x.is_constant:
            return self.model.constant(x.value.astype(x.dtype).view(dtype))
        floats = x.dtype != dtype and (x.is_float or is_float(dtype))
        self.require(not floats, "the HTP has no way to reach a float's bits", "Use --cpu-fallback")
        return x.cast(dtype)
