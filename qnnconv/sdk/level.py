"""Which of the SDK's optimisation levels suits a graph, judged without compiling it twice.

Level 1 schedules products better, and finalizes in half the time. Level 3 spreads the vector unit's work over its
threads. The weights below were fitted to Qualcomm's estimates for SA8255.
"""

from qnnconv.graph import Graph, Kind, Tensor, Trait
from qnnconv.graph.attention import attention_at
from qnnconv.graph.cost import macs
from qnnconv.graph.errata import avoids

MACS_PER_CYCLE_SAVED = 6000
_COPIES = ("Reshape", "Slice", "Concat", "Gather", "Pad")
AS_FAST_AT_LEVEL_1 = (*_COPIES, "Conv2d", "MatMul", "Add", "Softmax", "LayerNorm", "RmsNorm")
FUSED_AFTER_CONV = ("Relu", "Clip", "Gelu", "HardSwish", "Sigmoid", "Tanh")
_REDUCTIONS = ("ReduceMin", "ReduceMax", "ReduceMean", "ReduceSum")
PROVEN_AT_LEVEL_1 = (*AS_FAST_AT_LEVEL_1, *_REDUCTIONS, Kind.ELEMENTWISE, Trait.CAST, Trait.RESHUFFLE, "SpaceToDepth")


def level_for(graph: Graph, wanted: int | None = None) -> int:
    """The level that is wanted, or else the fastest, unless it would compute this graph wrongly."""
    level = wanted or _fastest_level(graph)
    unproven = level == 1 and not all(_is_proven_at_level_1(tensor) for tensor in graph.order() if tensor.inputs)
    return 3 if unproven and avoids(graph, "fall_back_to_level_3") else level


def _is_proven_at_level_1(tensor: Tensor) -> bool:
    has_batch = tensor.rank == 4 and tensor.shape[0] > 1
    if tensor.rank > 4 or (has_batch and tensor.op not in ("Gather", "Reshape", "RmsNorm")):
        return False
    if tensor.op == "Conv2d":
        return tensor.params["group"] == 1 and tensor.inputs[1].shape[0] == 1 and tensor.inputs[1].is_constant
    return tensor.is_a(*PROVEN_AT_LEVEL_1)


def _fastest_level(graph: Graph) -> int:
    order = [tensor for tensor in graph.order() if tensor.inputs]
    attends = any(attention and attention.weighted_sums for attention in map(attention_at, order))
    if not attends or any(tensor.encoding and tensor.op in ("Conv2d", "MatMul") for tensor in order):
        return 3
    return 1 if sum(map(macs, order)) / MACS_PER_CYCLE_SAVED > sum(map(_cycles_lost, order)) else 3


def _cycles_lost(tensor: Tensor) -> float:
    """How much longer the op takes at level 1 than at level 3."""
    x = tensor.inputs[0]
    if tensor.op in AS_FAST_AT_LEVEL_1 or (tensor.op in FUSED_AFTER_CONV and x.op == "Conv2d"):
        return 0
    if tensor.op == "Transpose" and all(reader.op == "MatMul" for reader in tensor.readers) and x.shape[:2] == (1, 1):
        return 0  # keys, which become the product's weights
    broadcasts = any(each.size < tensor.size for each in tensor.inputs)
    if tensor.op == "Mul" and (broadcasts or tensor.inputs[1].op == "Sigmoid"):
        return 0.1 * tensor.size
    return (0.6 if tensor.is_a(Kind.ELEMENTWISE) else 1.2) * max(x.size, tensor.size)
