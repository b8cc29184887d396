"""What every builder would otherwise repeat: the graph's edge, layouts, constants and names."""

from typing import TYPE_CHECKING

import numpy as np

from qnnconv.arrays import Port
from qnnconv.errors import Obstacle, Refusal
from qnnconv.frontend.proto import pb
from qnnconv.frontend.reader import Model
from qnnconv.frontend.weights import stored_constant
from qnnconv.graph import DType, Graph, Shape, Tensor
from qnnconv.graph import functions as fn
from qnnconv.graph.names import NamePool
from qnnconv.graph.types import FLOAT32, INT64

if TYPE_CHECKING:
    from numpy.typing import ArrayLike, DTypeLike

HIGHEST_EDGE_RANK = 5


class ModelWrapper:
    """The graph under construction. Tensors are objects, so an equal cast or transpose is made only once."""

    def __init__(self, source: Model) -> None:
        self.source, self.graph = source, Graph()
        self.obstacles: list[Obstacle] = []
        self.functions = {(each.domain, each.name, each.overload): each for each in source.proto.functions}
        edges = [*source.proto.graph.input, *source.proto.graph.output]
        self._names = NamePool(info.name for info in edges)

    def get_unique_name(self, stem: str) -> str:
        return self._names.get_unique_name(stem)

    def constant(self, value: "ArrayLike", dtype: "DTypeLike | None" = None) -> Tensor:
        return self.graph.constant(value, dtype)

    def stored(self, proto: "pb.TensorProto | pb.SparseTensorProto") -> Tensor:
        return stored_constant(self.graph, self.source, proto)

    def channels_last(self, x: Tensor) -> Tensor:
        return fn.move_axis(x, 1, -1)

    def channels_first(self, x: Tensor) -> Tensor:
        """Cancels against the next `channels_last`."""
        return fn.move_axis(x, -1, 1)

    def add_input(self, port: Port) -> Tensor:
        """The input as builders see it. The cast becomes int64 to int32, or float32 to fp16, on the chip."""
        if 0 in port.shape:  # it holds nothing, so the binary does without it
            return self.constant(np.zeros(port.shape), port.dtype)
        edge = self.graph.add_input(port.name, _edge_shape(port.shape), _edge_type(port.dtype))
        return edge.apply("CastIn", dtype=port.dtype).reshape(port.shape)

    def add_output(self, name: str, value: Tensor) -> None:
        if not value.size:
            raise Refusal(f"the output is empty, of shape {list(value.shape)}", "Leave it out with --outputs")
        if any(name == tensor.name for tensor in self.graph.inputs):
            name = self.get_unique_name(f"{name}_out")
        self.graph.add_output(name, value.reshape(_edge_shape(value.shape)), _edge_type(value.dtype))


def _edge_shape(shape: Shape) -> Shape:
    return shape if 1 <= len(shape) <= HIGHEST_EDGE_RANK else (int(np.prod(shape)),)


def _edge_type(dtype: DType) -> DType:
    if dtype.kind == "O":
        raise Refusal("it holds strings, which the HTP has no type for", "Use --cpu-fallback, or cut the graph")
    if dtype.kind not in "biuf" or dtype.type.__module__ != "numpy":
        raise Refusal(f"a binary cannot take or give {dtype}", "Put a Cast to a plain type at the model's edge")
    return {"float64": FLOAT32, "uint64": INT64}.get(dtype.name, dtype)
