"""The one intermediate form: a graph of QNN ops over typed tensors. Imports only numpy."""

from qnnconv.graph.graph import Graph
from qnnconv.graph.ops import Kind, Trait
from qnnconv.graph.tensor import Operand, Tensor
from qnnconv.graph.types import Array, DType, Shape

__all__ = ["Array", "DType", "Graph", "Kind", "Operand", "Shape", "Tensor", "Trait"]
