"""The ops that are left out of quantization: arithmetic on positions, sizes and coordinates, which it would break."""

from qnnconv.graph import Graph, Tensor, Trait
from qnnconv.graph.cost import macs


def excluded_ops(graph: Graph) -> set[Tensor]:
    """Ops that need exact inputs, and all that those come from. What follows a layer is inexact anyway."""
    order = graph.order()
    inexact, excluded = set[Tensor](), set[Tensor]()
    for y in order:
        is_layer = y.is_a(Trait.NORM) or macs(y) > y.size  # not an outer product, such as positions by frequencies
        if is_layer or (y.is_float and not inexact.isdisjoint(y.inputs)):
            inexact.add(y)
    for y in reversed(order):
        if y in excluded or (_needs_exact_inputs(y) and inexact.isdisjoint(y.inputs)):
            excluded.add(y)
            excluded.update(x for x in y.inputs if x.is_float)
        elif y.op == "GridSample" and y.inputs[1] not in inexact:
            excluded.add(y.inputs[1])
    return excluded


def _needs_exact_inputs(y: Tensor) -> bool:
    to_integer = y.is_a("Cast", "CastOut") and not y.is_float and y.inputs[0].is_float
    return to_integer or (y.is_a(Trait.JUMPS, "Sin", "Cos") and not y.is_a(Trait.SEARCH))
