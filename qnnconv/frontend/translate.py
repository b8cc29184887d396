"""An ONNX model as a Graph."""

import contextlib
from collections.abc import Iterator

from qnnconv.errors import Obstacle, Origin, QnnconvError, Refusal, UnsupportedModel, UsageError
from qnnconv.frontend.inference import Opaque
from qnnconv.frontend.proto import pb
from qnnconv.frontend.reader import Model, opsets_of
from qnnconv.frontend.signature import fix_inputs
from qnnconv.frontend.topology import initializers, needed_nodes, reads
from qnnconv.frontend.walk import Blocked, Scope
from qnnconv.frontend.weights import tensor_type
from qnnconv.frontend.wrapper import ModelWrapper
from qnnconv.graph import Graph, Tensor
from qnnconv.options import Options
from qnnconv.samples.arrays import Port


class PartlyTranslated(UnsupportedModel):
    """`rest` holds all the other nodes, so that later stages can be searched for obstacles too."""

    rest: Graph


def translate(source: Model, options: Options) -> Graph:
    """Raises UnsupportedModel with every node that cannot be translated."""
    scope, nodes, _ = begin(source, options)
    model = scope.model
    scope.walk(nodes)
    for name in output_names(source, options):
        with _at_port(model, Origin(name, "output")):
            if not isinstance(value := scope.get(name), Tensor):
                cure = "Use --cpu-fallback, or name the tensors in it with --outputs"
                raise Refusal("it is a sequence or an absent optional, and a binary gives only tensors", cure)
            model.add_output(name, value)
            model.graph.named[name] = value
    if model.obstacles:
        error = PartlyTranslated(model.obstacles)
        error.rest = model.partial_graph()
        raise error
    model.graph.named |= {name: x for name, stored in scope.values.items() if (x := model.if_read(stored)) is not None}
    model.graph.prune()
    return model.graph


def begin(source: Model, options: Options) -> "tuple[Scope, list[pb.NodeProto], list[Port]]":
    """A scope that holds the model's inputs, the nodes to walk, and those inputs."""
    onnx_graph, model = source.proto.graph, ModelWrapper(source)
    model.graph.rounding = options.rounding
    scope = Scope(model, opsets_of(source.proto.opset_import))
    scope.values.update(initializers(onnx_graph))
    outputs = output_names(source, options)
    given = {*scope.values, *(info.name for info in onnx_graph.input)}
    nodes = needed_nodes(onnx_graph.node, outputs, given)
    if clash := [name for node in nodes for name in node.output if name and name in given]:
        raise QnnconvError(f"the model is invalid: a node writes {clash[0]!r}, which is an input or an initializer")
    used = {name for node in nodes for name in reads(node)} | set(outputs) if options.outputs else set()
    ports, constants = fix_inputs(onnx_graph, options, used)
    for name, value in constants.items():
        scope.values[name] = model.graph.named[name] = model.constant(value)
    for port in ports:
        with _at_port(model, Origin(port.name, "input")):
            scope.values[port.name] = model.graph.named[port.name] = model.add_input(port)
        if port.name not in scope.values:
            scope.values[port.name] = Opaque(tensor_type(port.shape, port.dtype))
    return scope, nodes, ports


def output_names(source: Model, options: Options) -> list[str]:
    graph = source.proto.graph
    if options.outputs:
        known = {name for node in graph.node for name in node.output if name}
        known |= {info.name for info in graph.input} | set(initializers(graph))
        if unknown := [name for name in options.outputs if name not in known]:
            import difflib

            near = difflib.get_close_matches(unknown[0], known)
            raise UsageError(f"--outputs names {unknown[0]!r}, which is no tensor of the model. The nearest are {near}")
    return list(dict.fromkeys(options.outputs or (info.name for info in graph.output)))


@contextlib.contextmanager
def _at_port(model: ModelWrapper, origin: Origin) -> Iterator[None]:
    try:
        with model.graph.at(origin), contextlib.suppress(Blocked):  # the node that blocks it has been noted
            yield
    except Refusal as refusal:
        model.obstacles.append(Obstacle(*origin, refusal.reason, refusal.cure))
