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
UNPROVEN_AT_LEVEL_1 = ("Conv3d", "TransposeConv2d", "PoolMax2d", "PoolAvg2d")


def level_for(graph: Graph, wanted: int | None = None) -> int:
    """The level that is wanted, or else the fastest, unless it would compute this graph wrongly."""
    level = wanted or _fastest_level(graph)
    return 3 if level == 1 and not all(map(_is_right_at_level_1, graph.order())) else level


def _is_right_at_level_1(tensor: Tensor) -> bool:
    """There a strided depthwise convolution can give noise. So only what the tests run at that level may use it."""
    return not tensor.inputs or (tensor.op not in UNPROVEN_AT_LEVEL_1 and tensor.params.get("group", 1) == 1)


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
