"""The groups of layers that a mixed precision is chosen for."""

from collections.abc import Callable

import numpy as np

from qnnconv.graph import Graph, Tensor
from qnnconv.graph.cost import macs
from qnnconv.options import PRECISIONS, Precision
from qnnconv.passes.plan import Plan

STRETCHES = 8  # each is a run of layers, whose ops fall in up to three groups


def layer_precisions(graph: Graph, plan: Plan) -> Callable[[Tensor], Precision]:
    """The precision that the plan gives each op of an optimized graph."""
    if not plan.precision_by_group:
        return lambda _: plan.precision_of(graph)
    groups = groups_of(graph)
    return lambda y: PRECISIONS[plan.precision_by_group[groups[y]]]


def groups_of(graph: Graph) -> dict[Tensor, int]:
    """Layers with weights, attention and the rest differ most in what they tolerate, and so does depth."""
    order = [tensor for tensor in graph.order() if tensor.inputs]
    weighted = np.cumsum([bool(macs(tensor)) and tensor.inputs[1].is_constant for tensor in order])
    has_norms = any(tensor.op in ("LayerNorm", "RmsNorm") for tensor in order)
    groups = {}
    for tensor, depth in zip(order, weighted):
        attends = tensor.op in ("MatMul", "Softmax") or any(reader.op == "Softmax" for reader in tensor.readers)
        is_stream = tensor.op in ("Add", "LayerNorm", "RmsNorm") or _only_added(tensor)
        kind = 1 if attends else 2 if has_norms and is_stream else 0
        groups[tensor] = 3 * (max(int(depth) - 1, 0) * STRETCHES // max(int(weighted[-1]), 1)) + kind
    return groups


def _only_added(tensor: Tensor) -> bool:
    return all(reader.op == "Add" for reader in tensor.readers)
