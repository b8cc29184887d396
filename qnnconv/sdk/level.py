"""Which of the SDK's optimisation levels suits a graph, judged without compiling it twice.

Level 1 schedules products better, and finalizes in half the time. Level 3 spreads the vector unit's work over its
threads. The weights below were fitted to Qualcomm's estimates for SA8255.
"""

from qnnconv.graph import Graph, Tensor
from qnnconv.graph.cost import macs
from qnnconv.graph.ops import OPS, Kind

MACS_PER_CYCLE_SAVED = 6000
AT_NO_LOSS = (
    "Conv2d",
    "MatMul",
    "Add",
    "Softmax",
    "LayerNorm",
    "RmsNorm",
    "Reshape",
    "Slice",
    "Concat",
    "Gather",
    "Pad",
)
FUSED_AFTER_CONV = ("Relu", "Clip", "Gelu", "HardSwish", "Sigmoid", "Tanh")
PROVEN_AT_LEVEL_1 = (
    *AT_NO_LOSS, "CastIn", "CastOut", "Transpose", "Tile", "SpaceToDepth", "ReduceMin", "ReduceMax", "ReduceMean",
    "ReduceSum",
)  # fmt: skip


def level_for(graph: Graph, wanted: int | None = None) -> int:
    """The level that is wanted, or else the fastest, unless it would compute this graph wrongly."""
    level = wanted or _fastest_level(graph)
    return 3 if level == 1 and not all(map(_is_right_at_level_1, graph.order())) else level


def _is_right_at_level_1(tensor: Tensor) -> bool:
    """There, tensors with a batch axis and some convolutions give noise. So it takes only what transformers need."""
    if not tensor.inputs:
        return True
    if tensor.rank > 4 or (
        tensor.rank == 4 and tensor.shape[0] > 1 and tensor.op not in ("Gather", "Reshape", "RmsNorm")
    ):
        return False
    if tensor.op == "Conv2d":
        return tensor.params["group"] == 1 and tensor.inputs[1].shape[0] == 1 and tensor.inputs[1].is_constant
    return tensor.op in PROVEN_AT_LEVEL_1 or OPS[tensor.op].kind is Kind.ELEMENTWISE


def _fastest_level(graph: Graph) -> int:
    order = [tensor for tensor in graph.order() if tensor.inputs]
    attends = any(tensor.op == "MatMul" and tensor.inputs[0].op == "Softmax" for tensor in order)
    if not attends or any(tensor.encoding and tensor.op in ("Conv2d", "MatMul") for tensor in order):
        return 3
    return 1 if sum(map(macs, order)) / MACS_PER_CYCLE_SAVED > sum(map(_cycles_lost, order)) else 3


def _cycles_lost(tensor: Tensor) -> float:
    x = tensor.inputs[0]
    if tensor.op in AT_NO_LOSS or (tensor.op in FUSED_AFTER_CONV and x.op == "Conv2d"):
        return 0
    if tensor.op == "Transpose" and all(reader.op == "MatMul" for reader in tensor.readers) and x.shape[:2] == (1, 1):
        return 0  # keys, which become the product's weights
    if tensor.op == "Mul" and (
        min(each.size for each in tensor.inputs) < tensor.size or tensor.inputs[1].op == "Sigmoid"
    ):
        return 0.1 * tensor.size
    return (0.6 if OPS[tensor.op].kind is Kind.ELEMENTWISE else 1.2) * max(x.size, tensor.size)
