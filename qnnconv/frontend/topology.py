"""Which ONNX nodes a set of outputs needs, and in what order."""

from collections.abc import Container, Iterable, Iterator, Sequence

from qnnconv.errors import Origin, QnnconvError
from qnnconv.frontend.proto import pb

FunctionKey = tuple[str, str, str]  # domain, name and overload


def standard_domain(domain: str) -> str:
    return "" if domain == "ai.onnx" else domain


def function_key(node: "pb.NodeProto") -> FunctionKey:
    return standard_domain(node.domain), node.op_type, node.overload


def origin_of(node: "pb.NodeProto") -> Origin:
    return Origin(node.name or next(filter(None, node.output), ""), node.op_type)


def subgraphs(node: "pb.NodeProto") -> "Iterator[pb.GraphProto]":
    for attribute in node.attribute:
        if attribute.type == pb.AttributeProto.GRAPH:
            yield attribute.g


def all_nodes(nodes: "Iterable[pb.NodeProto]") -> "Iterator[pb.NodeProto]":
    """These nodes and those in their subgraphs."""
    for node in nodes:
        yield node
        for graph in subgraphs(node):
            yield from all_nodes(graph.node)


def initializers(graph: "pb.GraphProto") -> "dict[str, pb.TensorProto | pb.SparseTensorProto]":
    dense = {each.name: each for each in graph.initializer}
    return dense | {each.values.name: each for each in graph.sparse_initializer}


def reads(node: "pb.NodeProto") -> list[str]:
    """Its inputs, and the outer values that its subgraphs use."""
    names = [name for name in node.input if name]
    for graph in subgraphs(node):
        own = {info.name for info in graph.input} | {name for inner in graph.node for name in inner.output}
        own.update(initializers(graph))
        used = [name for inner in graph.node for name in reads(inner)] + [info.name for info in graph.output]
        names += (name for name in used if name and name not in own)
    return names


def needed_nodes(
    nodes: "Sequence[pb.NodeProto]", outputs: Iterable[str], given: Container[str]
) -> "list[pb.NodeProto]":
    """The nodes that compute `outputs` from the `given` values, each after those that it reads."""
    nodes = list(nodes)
    producers: dict[str, int] = {}
    for index, node in enumerate(nodes):
        for name in filter(None, node.output):
            if producers.setdefault(name, index) != index:
                raise QnnconvError(f"the model is invalid: two nodes write {name!r}")
    order: dict[int, pb.NodeProto] = {}  # by index, once all that a node reads is in it
    started = set[int]()
    stack: list[tuple[int | None, Iterator[str]]] = [(None, iter(outputs))]  # a node, and what it still has to read
    while stack:
        reader, names = stack[-1]
        if (wanted := next(names, None)) is None:
            stack.pop()
            if reader is not None:
                order[reader] = nodes[reader]
        elif (producer := producers.get(wanted)) is None:
            if wanted not in given:
                who = "the graph's output is" if reader is None else f"node {origin_of(nodes[reader]).node!r} reads"
                raise QnnconvError(f"the model is invalid: {who} {wanted!r}, which nothing produces")
        elif producer not in order:
            if producer in started:
                raise QnnconvError(f"the model is invalid: node {origin_of(nodes[producer]).node!r} is in a cycle")
            started.add(producer)
            stack.append((producer, iter(reads(nodes[producer]))))
    return list(order.values())
