"""Cloning a subgraph into another graph. Unlike `Graph.copy` it emits each op anew, so inputs may differ."""

from qnnconv.errors import Refusal
from qnnconv.graph import DType, Graph, Shape, Tensor
from qnnconv.graph.analysis import propagate


class SubgraphCloner:
    """Call it with a tensor to get its clone in `graph`. Cloning stops at the tensors that `mapping` already has."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.mapping: dict[Tensor, Tensor] = {}

    def __call__(self, end: Tensor) -> Tensor:
        return propagate(end, self.mapping, self._clone, lambda y: reversed(y.inputs))

    def add_input(self, name: str, shape: Shape, port_type: DType, dtype: DType) -> Tensor:
        return self.graph.add_input(name, shape, port_type).apply("CastIn", dtype=dtype)

    def feed(self, tensor: Tensor, name: str, port_type: DType) -> None:
        """Make an input stand for `tensor`."""
        self.mapping[tensor] = self.add_input(name, tensor.shape, port_type, tensor.dtype)

    def _clone(self, tensor: Tensor) -> Tensor:
        if tensor.op == "Input":
            raise Refusal(f"{tensor.name!r} is read in a way that a decoder of a known kind does not")
        with self.graph.at(tensor.origin):
            if not tensor.is_constant:
                return self.graph.emit(tensor.op, *(self.mapping[x] for x in tensor.inputs), **tensor.params)
            if tensor.encoding is None and not callable(tensor.content):
                return self.graph.constant(tensor.value, tensor.dtype)
            clone = self.graph.lazy_constant(tensor.shape, tensor.dtype, lambda: tensor.value)
        clone.encoding = tensor.encoding
        return clone
