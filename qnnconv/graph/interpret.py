"""Run a graph in numpy at full precision: the reference for range checks, calibration and tests of rewrites."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping

from qnnconv.graph.graph import Graph
from qnnconv.graph.ops import OPS
from qnnconv.graph.tensor import Tensor
from qnnconv.graph.types import Array, working_type

Watch = Callable[[Tensor, Array], Array]


def _unchanged(_tensor: Tensor, value: Array) -> Array:
    return value


def trace(
    graph: Graph, feeds: Mapping[str, Array], ends: list[Tensor] | None = None, watch: Watch = _unchanged
) -> Iterator[tuple[Tensor, Array]]:
    """Each input and computed tensor with its value, which is kept only until its last reader has run.

    `watch` sees every value, those of constants too, and returns the one to go on with.
    """
    order = [tensor for tensor in graph.order(ends) if not tensor.is_constant]
    reads_left = Counter(x for tensor in order for x in tensor.inputs)
    values: dict[Tensor, Array] = {}
    for tensor in order:
        if tensor.op == "Input":
            value = feeds[str(tensor.name)].astype(working_type(tensor.dtype), copy=False).reshape(tensor.shape)
        else:
            inputs = [watch(x, x.value) if x.is_constant else values[x] for x in tensor.inputs]
            value = OPS[tensor.op].run(inputs, tensor.params, tensor.dtype)
        values[tensor] = value = watch(tensor, value)
        for x in tensor.inputs:
            reads_left[x] -= 1
            if not reads_left[x]:
                values.pop(x, None)
        yield tensor, value


def output_values(graph: Graph, feeds: Mapping[str, Array], watch: Watch = _unchanged) -> list[Array]:
    outputs = set(graph.outputs)
    found = {tensor: value for tensor, value in trace(graph, feeds, watch=watch) if tensor in outputs}
    return [found[tensor] for tensor in graph.outputs]


def interpret(graph: Graph, feeds: Mapping[str, Array]) -> dict[str, Array]:
    return {str(tensor.name): value for tensor, value in zip(graph.outputs, output_values(graph, feeds))}
