"""Pools."""

from typing import Any

from op_builders.windows import Window
from qnnconv.frontend.builder import OpBuilder, register
from qnnconv.graph import Tensor
from qnnconv.graph import functions as fn


@register("MaxPool", "AveragePool")
class PoolBuilder(OpBuilder):
    def build(
        self, x: Tensor, *, ceil_mode: int = 0, count_include_pad: int = 0, storage_order: int = 0, **attributes: Any
    ) -> Tensor:
        window = Window.from_onnx(x.shape[2:], **attributes)
        self.require(x.rank == 4 and not ceil_mode and max(window.dilation) == 1, "only the plain 2-D form is built")
        pixels = self.model.channels_last(x)
        params = {"filter_size": window.size, "stride": window.stride, "pad_amount": window.pads}
        if self.node.op_type == "MaxPool":
            return self.model.channels_first(pixels.apply("PoolMax2d", **params))
        return self.model.channels_first(
            pixels.apply("PoolAvg2d", count_pad_for_edges=bool(count_include_pad), **params)
        )


@register("GlobalAveragePool")
class GlobalAveragePoolBuilder(OpBuilder):
    def build(self, x: Tensor) -> Tensor:
        return fn.reduce("ReduceMean", x, range(2, x.rank))
