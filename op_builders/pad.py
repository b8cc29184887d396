"""Pad, and Trilu: filling part of a tensor."""

import numpy as np

from op_builders.shapes import Ints
from qnnconv.frontend.builder import OpBuilder, register
from qnnconv.graph import Tensor
from qnnconv.graph import functions as fn


@register("Pad")
class PadBuilder(OpBuilder):
    """The amounts and axes must be constant."""

    def build(
        self,
        x: Tensor,
        pads: Ints,
        value: Tensor | float | None = None,
        axes: Tensor | None = None,
        *,
        mode: str = "constant",
    ) -> Tensor:
        self.require(mode in ("constant", "reflect", "edge", "wrap"), f"{mode!r} is no mode that ONNX defines")
        chosen = range(x.rank) if axes is None else [fn.axis_of(x, axis) for axis in self.ints(axes, "list of axes")]
        numbers = self.ints(pads, "list of amounts")
        self.require(len(numbers) == 2 * len(chosen), f"it has {len(numbers)} amounts for {len(chosen)} axes")
        given = dict(zip(chosen, zip(numbers, numbers[len(chosen) :])))
        amounts = [given.get(axis, (0, 0)) for axis in range(x.rank)]
        if mode != "constant":
            x = fn.pad(x, np.minimum(amounts, 0).tolist())
            for axis, (before, after) in enumerate(np.maximum(amounts, 0).tolist()):
                sources = np.pad(np.arange(size := x.shape[axis]), (before, after), mode).tolist()  # type: ignore[call-overload]
                x = fn.concat([fn.take(x, sources[:before], axis), x, fn.take(x, sources[before + size :], axis)], axis)
            return x
        if not isinstance(value, Tensor):
            return fn.pad(x, amounts, value or 0)
        if value.is_constant:
            return fn.pad(x, amounts, value.scalar or 0)
        inside = fn.pad(fn.broadcast_to(self.model.constant(True), x.shape), amounts)
        return fn.where(inside, fn.pad(x, amounts), value.reshape(()))


@register("Trilu")
class TriluBuilder(OpBuilder):
    def build(self, x: Tensor, k: Tensor | None = None, *, upper: int = 1) -> Tensor:
        rows, columns = (self.model.constant(np.arange(size)) for size in x.shape[-2:])
        first_columns = fn.unsqueeze(rows if k is None else rows + k.reshape(()), [1])
        return fn.where(columns >= first_columns if upper else columns <= first_columns, x, 0)
