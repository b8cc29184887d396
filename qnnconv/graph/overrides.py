"""The widths that an encodings file asks for, layer by layer. They follow a layer when it is fused into another."""

from __future__ import annotations

from typing import TYPE_CHECKING

from qnnconv.errors import Origin
from qnnconv.graph.ops import Trait

if TYPE_CHECKING:
    from qnnconv.graph.tensor import Tensor

FLOAT = 0  # in place of a number of bits


def add_override(overrides: dict[Origin | None, int], origin: Origin | None, bits: int) -> None:
    """An op is all floats or all integers, so a float wins. Otherwise the first one does."""
    if origin not in overrides or bits == FLOAT:
        overrides[origin] = bits


def pass_on_overrides(old: Tensor, new: Tensor) -> None:
    """`new` has replaced `old`, and now does the work of each layer that went with it."""
    overrides, gone, stack = old.graph.overrides, dict["Tensor", None](), [old]
    while stack:
        if (x := stack.pop()).detached and x not in gone:
            gone[x] = None
            stack += x.inputs
    heir = layer_of(new)
    lost = [x.origin for x in gone if x.origin in overrides and x.origin != heir.origin and _computes(x)]
    if lost and not heir.is_constant:
        left = {x.origin for x in old.graph.order([new]) if _computes(x)}
        for origin in lost:
            if origin not in left:
                add_override(overrides, heir.origin, overrides[origin])


def layer_of(x: Tensor) -> Tensor:
    """The op that computes a tensor. The HTP fuses a clamp into the op before it."""
    return x.before(Trait.VIEW, "Relu", "Clip", "FakeQuantize")


def stays_float(x: Tensor) -> bool:
    return x.graph.overrides.get(x.origin) == FLOAT and not x.is_a(Trait.SELECTS)


def _computes(x: Tensor) -> bool:
    return bool(x.inputs) and not x.is_a(Trait.SELECTS, Trait.CAST, "FakeQuantize")
