"""Arithmetic on positions, sizes and coordinates, which quantizing would not blur but break."""

from qnnconv.graph import Graph, Tensor
from qnnconv.graph.cost import macs
from qnnconv.passes.quantize.integer_forms import NORMS

# A small error in what these read can change their result altogether.
_BRITTLE = (
    "Floor", "Ceil", "Round", "Truncate", "Rem", "Sign", "Sin", "Cos",
    "Equal", "NotEqual", "Less", "LessEqual", "Greater", "GreaterEqual",
)  # fmt: skip


def exact_ops(graph: Graph) -> set[Tensor]:
    """Brittle ops and all that they are computed from, unless that comes out of a layer and so is blurred anyway."""
    order, blurred, exact = graph.order(), set[Tensor](), set[Tensor]()
    for y in order:
        if _is_layer(y) or (y.is_float and not blurred.isdisjoint(y.inputs)):
            blurred.add(y)
    for y in reversed(order):
        if y in exact or (_is_brittle(y) and blurred.isdisjoint(y.inputs)):
            exact.add(y)
            exact.update(x for x in y.inputs if x.is_float)
        elif y.op == "GridSample" and y.inputs[1] not in blurred:
            exact.add(y.inputs[1])
    return exact


def _is_layer(y: Tensor) -> bool:
    """An outer product, such as positions by frequencies, is none."""
    return y.op in NORMS or macs(y) > y.size


def _is_brittle(y: Tensor) -> bool:
    return y.op in _BRITTLE or (y.op in ("Cast", "CastOut") and not y.is_float and y.inputs[0].is_float)
