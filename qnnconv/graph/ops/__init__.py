"""The table of ops: each one's result shape, its values in numpy, and its name in QNN."""

from qnnconv.graph.ops import elementwise, image, indexing, movement, network, quantized, reduction  # noqa: F401
from qnnconv.graph.ops.definition import OPS, Kind, OpDef

__all__ = ["OPS", "Kind", "OpDef"]
