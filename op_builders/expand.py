"""Repeating a tensor."""

from qnnconv.frontend.builder import OpBuilder, register
from qnnconv.graph import Tensor
from qnnconv.graph import functions as fn


@register("Expand")
class ExpandBuilder(OpBuilder):
    """The shape must be constant."""

    def build(self, x: Tensor, shape: Tensor) -> Tensor:
        return fn.broadcast_to(x, self.ints(shape, "shape"))


@register("Tile")
class TileBuilder(OpBuilder):
    """The repeats must be constant."""

    def build(self, x: Tensor, repeats: Tensor) -> Tensor:
        return fn.tile(x, self.ints(repeats, "list of repeats"))
