"""Looking at a graph between stages: a listing for people, and a verifier for tests."""

from collections import Counter
from collections.abc import Iterator

from qnnconv.graph.graph import Graph
from qnnconv.graph.ops import OPS
from qnnconv.graph.tensor import Tensor


def listing(graph: Graph) -> Iterator[str]:
    """A line for each op, such as `%3 = Relu(%2): float32[1, 8]  # '/relu' (Relu)`."""
    names: dict[Tensor, str] = {}
    for y in graph.order():
        if y.is_constant:
            names[y] = f"const{list(y.shape)}" if y.scalar is None else f"{y.scalar:g}"
            continue
        names[y] = f"%{len(names)}" if y.name is None else ascii(y.name)
        arguments = [*(names[x] for x in y.inputs), *(f"{key}={value}" for key, value in y.params.items())]
        origin = f"  # {y.origin.node!a} ({y.origin.op!a})" if y.origin else ""
        yield f"{names[y]} = {y.op}({', '.join(arguments)}): {y.dtype}{list(y.shape)}{origin}"


def verify_graph(graph: Graph, stage: str) -> None:
    """Raises AssertionError if a stage has broken something that the others rely on."""
    problems = list(_problems(graph))
    assert not problems, f"after {stage}, " + "; ".join(problems[:5])


def _problems(graph: Graph) -> Iterator[str]:
    order = graph.order([*graph.inputs, *graph.outputs])
    live, ports = set(order), {*graph.inputs, *graph.outputs}
    if graph.origin is not None:
        yield f"the origin {graph.origin} is still in scope"
    yield from (f"two ports are named {name!r}" for name, n in Counter(x.name for x in ports).items() if n > 1)
    for y in order:
        if y.graph is not graph or y.detached:
            yield f"{y} is read, but is no longer part of this graph"
        if (y.name is not None) != (y in ports) or (y.op == "Input" and y not in graph.inputs):
            yield f"{y} and the graph disagree on whether it is a port"
        if any(y not in x.readers for x in y.inputs) or any(y not in reader.inputs for reader in y.readers):
            yield f"the links between {y} and its neighbours do not agree"
        if not y.is_constant and not live.issuperset(y.readers):
            yield f"no output depends on {set(y.readers) - live}, which read {y}"
        if y.inputs and y.origin is None:
            yield f"{y}, read by {list(y.readers)}, has no origin"
        if y.inputs and tuple(OPS[y.op].shape(*(x.shape for x in y.inputs), **y.params)) != y.shape:
            yield f"{y} does not have the shape that its op gives"
