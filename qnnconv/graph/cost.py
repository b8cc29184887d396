"""The least time that a graph can take, from its arithmetic and from the bytes that it must move."""

import math
from collections.abc import Collection

from qnnconv.graph.graph import Graph
from qnnconv.graph.tensor import Tensor

# The limits of Qualcomm's estimator for SA8255, per cycle at 1.5 GHz.
DDR_BYTES_PER_CYCLE = 30
MACS_PER_CYCLE = {"float": 4096, 16: 8192, 8: 16384}  # by the activations' bits


def macs(tensor: Tensor) -> int:
    """The multiply-adds of a product or a convolution."""
    match tensor.op:
        case "MatMul":
            return tensor.size * tensor.inputs[0].shape[-1]
        case "Conv2d" | "Conv3d":
            return tensor.size * math.prod(tensor.inputs[1].shape[:-1])
        case "TransposeConv2d":
            return math.prod(tensor.inputs[0].shape[:-1]) * tensor.inputs[1].size
    return 0


def floor_cycles(graph: Graph) -> int:
    """No run of this legalized graph can take fewer cycles, so an estimate below this has left something out."""
    return floor_of([y for y in graph.order() if y.inputs])


def floor_of(ops: Collection[Tensor]) -> int:
    """As `floor_cycles`, for some of its ops. What they pass to and from the others stays on the chip."""
    arithmetic = 0.0
    for tensor in ops:
        if count := macs(tensor):
            encoding = tensor.inputs[0].encoding
            arithmetic += count / MACS_PER_CYCLE[8 * min(encoding.dtype.itemsize, 2) if encoding else "float"]
    return round(max(arithmetic, _ddr_bytes(ops) / DDR_BYTES_PER_CYCLE))


def _ddr_bytes(ops: Collection[Tensor]) -> int:
    """The graph's inputs, outputs and weights among them. Of a table, only the rows gathered count."""
    total = sum(y.size * y.dtype.itemsize for y in ops if y.name is not None)
    for tensor in {x for y in ops for x in y.inputs if not x.inputs}:
        touched = sum(r.size if r.op == "Gather" and r.inputs[0] is tensor else tensor.size for r in tensor.readers)
        bits = tensor.encoding.bits if tensor.encoding else 8 * tensor.dtype.itemsize
        total += min(touched, tensor.size) * bits // 8
    return total
