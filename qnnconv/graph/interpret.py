"""Run a graph in numpy at full precision: the reference for range checks, calibration and tests of rewrites."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping

from qnnconv.graph.graph import Graph
from qnnconv.graph.ops import OPS
from qnnconv.graph.tensor import Tensor
from qnnconv.graph.types import Array, working_type

Watch = Callable[[Tensor, Array], Array]


def evaluate(y: Tensor, inputs: list[Array]) -> Array:
    """An op's value from those of its inputs. For an input of the graph, the one operand is what it is fed."""
    if y.op == "Input":
        return inputs[0].astype(working_type(y.dtype), copy=False).reshape(y.shape)
    return OPS[y.op].run(inputs, y.params, y.dtype)


def _unchanged(_tensor: Tensor, value: Array) -> Array:
    return value


def trace(
    graph: Graph,
    feeds: Mapping[str, Array],
    ends: list[Tensor] | None = None,
    watch: Watch = _unchanged,
    compute: Callable[[Tensor, list[Array]], Array] = evaluate,
) -> Iterator[tuple[Tensor, Array]]:
    """Each input and computed tensor with its value, which is kept only until its last reader has run.

    `watch` sees every value, those of constants too, and returns the one to go on with.
    """
    order = [tensor for tensor in graph.order(ends) if not tensor.is_constant]
    reads_left = Counter(x for tensor in order for x in tensor.inputs)
    values: dict[Tensor, Array] = {}
    for tensor in order:
        inputs = [watch(x, x.value) if x.is_constant else values[x] for x in tensor.inputs] or [feeds[str(tensor.name)]]
        value = compute(tensor, inputs)
        del inputs
        for x in tensor.inputs:
            reads_left[x] -= 1
            if not reads_left[x]:
                values.pop(x, None)
        values[tensor] = value = watch(tensor, value)  # only now, since it may make a copy
        yield tensor, value
        if not reads_left[tensor]:
            del values[tensor]


def output_values(graph: Graph, feeds: Mapping[str, Array], watch: Watch = _unchanged) -> list[Array]:
    outputs = set(graph.outputs)
    found = {tensor: value for tensor, value in trace(graph, feeds, watch=watch) if tensor in outputs}
    return [found[tensor] for tensor in graph.outputs]


def interpret(graph: Graph, feeds: Mapping[str, Array]) -> dict[str, Array]:
    return {str(tensor.name): value for tensor, value in zip(graph.outputs, output_values(graph, feeds))}
