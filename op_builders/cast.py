"""Changes of type."""

from qnnconv.frontend.builder import OpBuilder, register
from qnnconv.frontend.weights import element_type
from qnnconv.graph import Tensor


@register("Cast")
class CastBuilder(OpBuilder):
    def build(self, x: Tensor, *, to: int, saturate: int = 1, round_mode: str = "up") -> Tensor:
        return x.cast(element_type(to))


@register("CastLike")
class CastLikeBuilder(OpBuilder):
    def build(self, x: Tensor, like: Tensor, *, saturate: int = 1, round_mode: str = "up") -> Tensor:
        return x.cast(like.dtype)
