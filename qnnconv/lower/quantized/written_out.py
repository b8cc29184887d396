"""Quantized ops that are written out in ordinary ones, which then need lowering themselves."""

from qnnconv.graph import Tensor
from qnnconv.graph import functions as fn
from qnnconv.graph.rewrite import Rules
from qnnconv.lower.quantized.forms import whole_bytes

rules = Rules()


@rules("Snap")
def hold_narrow_codes_in_bytes(snap: Tensor) -> Tensor | None:
    encoding = snap.params["encoding"]
    if encoding.bits in (8, 16):
        return None
    return snap.with_inputs(fn.clip(snap.inputs[0], *encoding.limits), encoding=whole_bytes(encoding))
