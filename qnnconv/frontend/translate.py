"""An ONNX model as a Graph."""

import contextlib
from collections.abc import Iterator

from qnnconv.errors import Obstacle, Origin, Refusal, UnsupportedModel, UsageError
from qnnconv.frontend.reader import Model, opsets_of
from qnnconv.frontend.signature import fix_inputs
from qnnconv.frontend.topology import needed_nodes, reads
from qnnconv.frontend.walk import Scope, Unknown
from qnnconv.frontend.wrapper import ModelWrapper
from qnnconv.graph import Graph, Tensor
from qnnconv.options import Options


def output_names(source: Model, options: Options) -> list[str]:
    graph = source.proto.graph
    if options.outputs:
        known = {name for node in graph.node for name in node.output} | {info.name for info in graph.input}
        if unknown := [name for name in options.outputs if name not in known]:
            import difflib

            near = difflib.get_close_matches(unknown[0], known)
            raise UsageError(f"--outputs names {unknown[0]!r}, which is no tensor of the model. The nearest are {near}")
    return list(dict.fromkeys(options.outputs or (info.name for info in graph.output)))


def translate(source: Model, options: Options) -> Graph:
    """Raises UnsupportedModel with every node that cannot be translated."""
    onnx_graph, model = source.proto.graph, ModelWrapper(source)
    model.graph.rounding = options.rounding
    scope = Scope(model, opsets_of(source.proto.opset_import))
    scope.store(onnx_graph)
    outputs = output_names(source, options)
    nodes = needed_nodes(onnx_graph.node, outputs, {*scope.values, *(info.name for info in onnx_graph.input)})
    used = {name for node in nodes for name in reads(node)} | set(outputs) if options.outputs else set()
    ports, constants = fix_inputs(onnx_graph, options, used)

    scope.values.update({name: model.constant(value) for name, value in constants.items()})
    for port in ports:
        scope.values[port.name] = Unknown
        with _at_edge(model, Origin(port.name, "input")):
            scope.values[port.name] = model.graph.named[port.name] = model.add_input(port)
    scope.walk(nodes)
    for name in outputs:
        with _at_edge(model, Origin(name, "output")):
            if not isinstance(value := scope.get(name), Tensor):
                raise Refusal("it is a sequence or an optional, and a binary gives only tensors")
            model.add_output(name, value)
    if model.obstacles:
        raise UnsupportedModel(model.obstacles)
    model.graph.named |= {name: x for name, x in scope.values.items() if isinstance(x, Tensor)}
    model.graph.prune()
    return model.graph


@contextlib.contextmanager
def _at_edge(model: ModelWrapper, origin: Origin) -> Iterator[None]:
    model.graph.origin = origin
    try:
        yield
    except Refusal as refusal:
        model.obstacles.append(Obstacle(*origin, refusal.reason, refusal.cure))
    except Unknown:
        pass  # the node that caused it has been noted
    model.graph.origin = None
