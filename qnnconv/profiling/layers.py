"""Grouping a final graph's ops into layers: the ops of one ONNX node, with those that the SDK fuses into them."""

import graphlib
from collections import defaultdict
from collections.abc import Hashable

from qnnconv.checking.excerpts import ops_of
from qnnconv.graph import Graph, Kind, Tensor, Trait
from qnnconv.graph.attention import attention_at
from qnnconv.graph.cost import macs

Layer = tuple[Tensor, ...]


def layers_of(graph: Graph) -> list[Layer]:
    """Each comes after those that it reads. Nodes whose ops read each other both ways share a layer."""
    ops = ops_of(graph)
    parents: dict[Hashable, Hashable] = {}

    def root(y: Tensor) -> Hashable:
        key: Hashable = y.origin
        while key in parents:
            key = parents[key]
        return key

    def join(*tensors: Tensor) -> None:
        first, *others = dict.fromkeys(root(y) for y in tensors if y.inputs)
        parents.update(dict.fromkeys(others, first))

    for y in ops:
        if attention := attention_at(y):
            join(attention.scores, *attention.steps, y, *attention.weighted_sums)
        elif (product := _fused_into(y)) is not None:
            join(product, y)
    while True:
        members, reads = defaultdict[Hashable, list[Tensor]](list), defaultdict[Hashable, dict[Hashable, None]](dict)
        for y in ops:
            members[root(y)].append(y)
            reads[root(y)] |= dict.fromkeys(root(x) for x in y.inputs if x.inputs and root(x) != root(y))
        try:
            return [tuple(members[key]) for key in graphlib.TopologicalSorter(reads).static_order()]
        except graphlib.CycleError as cycle:
            join(*(members[key][0] for key in cycle.args[1]))


def _fused_into(y: Tensor) -> Tensor | None:
    """The product whose activation this op is, or is part of."""
    data = [x for x in y.inputs if not x.is_constant]
    if not y.is_a(Kind.ELEMENTWISE) or y.is_a(Trait.CAST) or not data:
        return None
    x = min(data, key=lambda each: each.op == "Sigmoid")
    if any(other is not x and other.inputs != (x,) for other in data):
        return None
    return x if x.is_a(Trait.PRODUCT) else _fused_into(x) if x.op == "Clip" else None


def chief_of(layer: Layer) -> Tensor:
    """The op that does most of the layer's work."""
    return max(
        layer, key=lambda y: (macs(y), not y.is_a(Kind.MOVEMENT, "CastIn", "CastOut"), y.op != "Reshape", y.size)
    )
