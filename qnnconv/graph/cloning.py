"""Copying a piece of one graph into another."""

from qnnconv.errors import Refusal
from qnnconv.graph import Graph, Shape, Tensor
from qnnconv.graph.types import DType


class SubgraphCloner:
    """Call it with a tensor to get its twin in `graph`. Copying stops at the tensors that `twins` already has."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.mapping: dict[Tensor, Tensor] = {}

    def __call__(self, end: Tensor) -> Tensor:
        stack = [end]
        while stack:
            if (tensor := stack[-1]) in self.mapping:
                stack.pop()
            elif waiting := [x for x in tensor.inputs if x not in self.mapping]:
                stack += reversed(waiting)
            else:
                with self.graph.at(tensor.origin):
                    self.mapping[tensor] = self._copy(tensor)
        return self.mapping[end]

    def add_input(self, name: str, shape: Shape, edge: DType, inner: DType) -> Tensor:
        return self.graph.add_input(name, shape, edge).apply("CastIn", dtype=inner)

    def feed(self, tensor: Tensor, name: str, edge: DType) -> None:
        """Make an input stand for `tensor`."""
        self.mapping[tensor] = self.add_input(name, tensor.shape, edge, tensor.dtype)

    def _copy(self, tensor: Tensor) -> Tensor:
        if tensor.op == "Input":
            raise Refusal(f"{tensor.name!r} is read in a way that a decoder of a known kind does not")
        if not tensor.is_constant:
            return self.graph.emit(tensor.op, *(self.mapping[x] for x in tensor.inputs), **tensor.params)
        if tensor.encoding is None and not callable(tensor.content):
            return self.graph.constant(tensor.value, tensor.dtype)
        twin = self.graph.lazy_constant(tensor.shape, tensor.dtype, lambda: tensor.value)
        twin.encoding = tensor.encoding
        return twin
