"""Resizing."""

from typing import Any

from qnnconv.frontend.builder import OpBuilder, register
from qnnconv.graph import Tensor


@register("Resize")
class ResizeBuilder(OpBuilder):
    def build(self, x: Tensor, roi: Tensor | None, scales: Tensor, **attributes: Any) -> Tensor:
        factors = self.numbers(scales, "scale")
        plain = {"mode": "nearest", "coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
        self.require(
            plain.items() <= attributes.items() and all(f == int(f) for f in factors), "only repeats are built"
        )
        pixels = self.model.channels_last(x)
        shape = (x.shape[0], x.shape[2] * int(factors[2]), x.shape[3] * int(factors[3]), x.shape[1])
        return self.model.channels_first(pixels.apply("Upsample", shape=shape))
