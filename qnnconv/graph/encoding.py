"""How a real-valued tensor is held as integer codes."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from qnnconv.graph.types import Array

if TYPE_CHECKING:
    from qnnconv.graph.tensor import Tensor


@dataclass(frozen=True, eq=False)
class Encoding:
    """real = (code - zero_point) * scale"""

    scale: Array
    zero_point: Array
    bits: int
    signed: bool


def carried_encoding(op: str, inputs: tuple[Tensor, ...], params: dict[str, Any]) -> Encoding | None:
    """The encoding that still fits a quantized constant once `op` is folded into it."""
    encoding = inputs[0].encoding
    return encoding if op in ("Reshape", "Transpose") and encoding and encoding.scale.size == 1 else None
