"""Finding attention in a graph: MatMul(queries, keys) -> scale, mask -> Softmax -> MatMul(weights, values)."""

from typing import NamedTuple

from qnnconv.graph.ops import Kind
from qnnconv.graph.tensor import Tensor

MAX_STEPS = 16  # ops between a MatMul and the Softmax; it only bounds the search, as exporters write a handful


class Attention(NamedTuple):
    scores: Tensor  # the MatMul of queries and keys
    steps: list[Tensor]  # the elementwise ops and Reshapes from there to the Softmax, in order
    softmax: Tensor

    @property
    def weighted_sums(self) -> list[Tensor]:
        """The MatMuls that read the Softmax directly. A classifier's Softmax has none."""
        return [reader for reader in self.softmax.readers if reader.op == "MatMul"]


def attention_at(softmax: Tensor) -> Attention | None:
    """The attention round this op, if it is a Softmax over the result of a MatMul."""
    path = _path_from("MatMul", softmax.inputs[0]) if softmax.op == "Softmax" else []
    return Attention(path[0], path[1:], softmax) if path else None


def attention_before(product: Tensor) -> Attention | None:
    """The attention whose weights are this MatMul's first input. Steps may follow the Softmax too."""
    path = _path_from("Softmax", product.inputs[0])
    return attention_at(path[0]) if path else None


def _path_from(op: str, end: Tensor) -> list[Tensor]:
    """The shortest chain of steps from such an op to `end`, both included. Empty if there is none."""
    paths, seen = [[end]], {end}
    for path in paths:
        first = path[0]
        if first.op == op:
            return path
        if len(path) <= MAX_STEPS and first.is_a(Kind.ELEMENTWISE, "Reshape"):
            sources = [x for x in first.inputs if x.size == first.size and x not in seen]
            paths += [[x, *path] for x in sources]
            seen.update(sources)
    return []
