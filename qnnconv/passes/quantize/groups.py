"""Mixed precision: the groups of layers that each get a precision of their own."""

from collections.abc import Callable

import numpy as np

from qnnconv.graph import Graph, Tensor
from qnnconv.graph.cost import macs
from qnnconv.options import PRECISIONS, Precision
from qnnconv.passes.plan import Plan

SECTIONS = 8  # runs of layers, with up to three groups each; the search simulates every group, so they are few


def layer_precisions(graph: Graph, plan: Plan) -> Callable[[Tensor], Precision]:
    """The precision that the plan gives each op of an optimized graph."""
    if not plan.precision_by_group:
        return lambda _: plan.precision_of(graph)
    groups = groups_of(graph)
    return lambda y: PRECISIONS[plan.precision_by_group[groups[y]]]


def groups_of(graph: Graph) -> dict[Tensor, int]:
    """Ops are grouped by depth, and by kind: attention (any MatMul left), the residual stream, and the rest."""
    order = [tensor for tensor in graph.order() if tensor.inputs]
    weighted = np.cumsum([bool(macs(tensor)) and tensor.inputs[1].is_constant for tensor in order])
    has_norms = any(tensor.op in ("LayerNorm", "RmsNorm") for tensor in order)
    groups = {}
    for tensor, depth in zip(order, weighted):
        attends = tensor.op in ("MatMul", "Softmax") or any(reader.op == "Softmax" for reader in tensor.readers)
        is_stream = tensor.op in ("Add", "LayerNorm", "RmsNorm") or all(reader.op == "Add" for reader in tensor.readers)
        kind = 1 if attends else 2 if has_norms and is_stream else 0
        section = max(int(depth) - 1, 0) * SECTIONS // max(int(weighted[-1]), 1)
        groups[tensor] = 3 * section + kind
    return groups
