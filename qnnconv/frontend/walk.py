"""The one forward walk over ONNX nodes: those of the model, of a subgraph, or of a function's body."""

import contextlib
import inspect
import traceback
from collections import ChainMap
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from qnnconv.errors import BuilderCrash, Obstacle, QnnconvError, Refusal, UnsupportedModel
from qnnconv.frontend.attributes import Attributes, attribute_value, attributes_of, resolved
from qnnconv.frontend.builder import OpBuilder, Value, builders
from qnnconv.frontend.conditional import InvalidPath
from qnnconv.frontend.inference import Opaque, complaint_about, inferred_types, one_node_model
from qnnconv.frontend.limits import OverLimit, require_depth
from qnnconv.frontend.proto import pb
from qnnconv.frontend.reader import NEWEST_OPSET, opsets_of
from qnnconv.frontend.registry import STANDARD_BUILDERS
from qnnconv.frontend.standard import fold_with_onnx, has_function, schema_of, standard_function
from qnnconv.frontend.topology import function_key, initializers, needed_nodes, origin_of, reads, subgraphs
from qnnconv.frontend.unsupported import CPU_CURE, RANDOM_OPS, REASON_OF, no_builder
from qnnconv.frontend.weights import declared_dims, element_type
from qnnconv.frontend.wrapper import ModelWrapper
from qnnconv.graph import Tensor


class Blocked(Exception):
    """A node reads an Opaque value. The node that made it is the obstacle, not this one."""


class Scope:
    """The values that nodes can see, by name. An initializer stays a proto until it is first read."""

    def __init__(
        self,
        model: ModelWrapper,
        opsets: Mapping[str, int],
        values: "ChainMap[str, Any] | None" = None,
        arguments: "Attributes | None" = None,
        depth: int = 0,
    ) -> None:
        require_depth(depth)
        self.model, self.opsets, self.depth = model, opsets, depth
        self.values: ChainMap[str, Any] = ChainMap() if values is None else values
        self.arguments = arguments  # the attributes of the function call that this is the body of

    def peek(self, name: str) -> Value | Opaque:
        value = self.values[name] if name else None
        return self.model.stored(value) if isinstance(value, pb.TensorProto | pb.SparseTensorProto) else value

    def get(self, name: str) -> Value:
        if isinstance(value := self.peek(name), Opaque):
            raise Blocked
        return value

    def run_graph(self, graph: "pb.GraphProto", *inputs: Value) -> list[Value]:
        """Translate a subgraph in line, and give its outputs."""
        inner = Scope(self.model, self.opsets, self.values.new_child(), self.arguments, self.depth + 1)
        inner.values.update(initializers(graph))
        inner.values.update(zip((info.name for info in graph.input), inputs))
        if len(inputs) > len(graph.input) or any(info.name not in inner.values.maps[0] for info in graph.input):
            raise Refusal(f"the node is not valid: its subgraph takes {len(graph.input)} inputs, not {len(inputs)}")
        return inner.run_nodes(graph.node, [info.name for info in graph.output])

    def run_nodes(self, nodes: "Sequence[pb.NodeProto]", outputs: Sequence[str]) -> list[Value]:
        self.model.budget.spend(1)
        self.walk(needed_nodes(nodes, filter(None, outputs), self.values))
        return [self.get(name) for name in outputs]

    def run_standard(self, op: str, inputs: Sequence[Value], count: int, attributes: dict[str, Any]) -> list[Value]:
        """An op that a builder asks for, and that ONNX defines as a function."""
        from onnx.helper import make_node

        names = ["" if x is None else f"input_{at}" for at, x in enumerate(inputs)]
        node = make_node(op, names, [f"output_{at}" for at in range(count)], **attributes)
        scope = Scope(self.model, {"": NEWEST_OPSET}, ChainMap(dict(zip(names, inputs))), {}, self.depth + 1)
        return scope.run_nodes([node], node.output)

    def walk(self, nodes: "Iterable[pb.NodeProto]") -> None:
        """A node that fails is noted and the walk goes on, so that all obstacles are found at once."""
        graph = self.model.graph
        caller = graph.origin
        for node in nodes:
            with graph.at(origin_of(node) if caller is None or self.arguments is None else caller):
                results = self._results(node)
            for name, result in zip(node.output, results):
                self.values[name] = result
                if self.depth == 0 and name and isinstance(result, Tensor):
                    graph.named[name] = result

    def skip(self, node: "pb.NodeProto") -> None:
        """Only type the node's outputs."""
        self.values.update(zip(node.output, self._stand_ins(node, None)))

    def stand_in(self, type_: "pb.TypeProto", floats_only: bool = False) -> Tensor | Opaque:
        """For a value that cannot be computed here: an extra input of the graph, where the type allows that."""
        with contextlib.suppress(Refusal):
            dims, dtype = declared_dims(type_), element_type(type_.tensor_type.elem_type)
            is_static = dims is not None and all(isinstance(dim, int) for dim in dims)
            if is_static and dtype.kind in ("f" if floats_only else "biuf"):
                return self.model.placeholder(tuple(map(int, dims or ())), dtype)
        return Opaque(type_)

    def _results(self, node: "pb.NodeProto") -> Sequence[Any]:
        model = self.model
        try:
            model.budget.spend(1)
            return self._translate(node)
        except Blocked:
            refusal = None
        except OverLimit as error:
            if self.depth:
                raise
            raise UnsupportedModel([*model.obstacles, self._obstacle(node, error)]) from None
        except Refusal as error:
            refusal = error
        if isinstance(refusal, InvalidPath) and model.graph.condition is not None:
            raise refusal
        return self._stand_ins(node, refusal)

    def _stand_ins(self, node: "pb.NodeProto", refusal: Refusal | None) -> Sequence[Any]:
        """Note the refusal, if any, and give typed values in place of the node's outputs."""
        model = self.model
        values = {name: self._typed(name) for name in reads(node)}
        types = inferred_types(self._alone(node))
        dynamic = any(isinstance(x, Opaque) for x in values.values())
        if refusal is not None:
            if types is None and model.graph.condition is not None and not (dynamic or any(subgraphs(node))):
                raise InvalidPath(str(self._obstacle(node, Refusal(refusal.reason))))
            model.obstacles.append(self._obstacle(node, refusal))
        model.failures += 1
        model.stranded.update(dict.fromkeys(x for x in values.values() if isinstance(x, Tensor)))
        known = types or (model.declared_types if self.depth == 0 else {})
        # Integers computed from a tensor of unknown shape mostly hold that shape. As inputs they would only be refused
        # again where they are used, so they stay opaque.
        return [self.stand_in(known.get(name, pb.TypeProto()), dynamic) for name in node.output]

    def _alone(self, node: "pb.NodeProto") -> "pb.ModelProto":
        values = {name: self._typed(name) for name in reads(node)}
        return one_node_model(resolved(node, attributes_of(node, self.arguments)), self.opsets, values)

    def _typed(self, name: str) -> Value | Opaque:
        try:
            return self.peek(name)
        except Refusal:
            return Opaque(pb.TypeProto())

    def _obstacle(self, node: "pb.NodeProto", refusal: Refusal) -> Obstacle:
        own = origin_of(node)
        origin = self.model.graph.origin or own
        inside = "" if origin == own else f"in the {own.op} {own.node!r} that it expands to, "
        return Obstacle(*origin, inside + refusal.reason, refusal.cure)

    def _translate(self, node: "pb.NodeProto") -> Sequence[Any]:
        domain, op, _ = key = function_key(node)
        attributes = attributes_of(node, self.arguments)
        opset = self.opsets.get(domain, 1)
        builder = builders().get((domain, op))
        function = self.model.functions.get(key)
        # As in ONNX Runtime, an op goes before the model's function of that name, unless it is newer than the opset.
        if function is not None and (builder is None or node.overload or not (domain or schema_of(op, "", opset))):
            self.model.budget.foresee(self.model.budget.function_size(key))
            results = self._call(function, node, attributes)
        elif domain not in self.opsets and not domain:
            raise Refusal("the model is invalid: it imports no opset for ONNX's own ops")
        elif builder is None:
            results = self._without_builder(resolved(node, attributes), opset, attributes)
        else:
            results = self._build(builder(self, node, opset), attributes)
        if any(node.output[len(results) :]):
            raise Refusal(f"only its first {len(results)} outputs can be computed")
        return results

    def _build(self, builder: OpBuilder, attributes: Attributes) -> Sequence[Any]:
        inputs = [self.get(name) for name in builder.node.input]
        keywords = {name: attribute_value(attribute, self.model) for name, attribute in attributes.items()}
        while inputs and inputs[-1] is None:
            inputs.pop()
        try:
            result = builder.build(*inputs, **keywords)
            results = result if isinstance(result, tuple) else (result,)
            if strays := [each for each in results if not isinstance(each, Tensor | list | None)]:
                raise TypeError(f"it gave {type(strays[0]).__name__}, not a tensor")
        except (QnnconvError, Blocked, MemoryError, OSError):
            raise
        except Exception as error:  # builders take a valid node for granted, so the fault may be the node's
            complaint = _misuse(builder, inputs, keywords)
            if not complaint and schema_of(builder.node.op_type, function_key(builder.node)[0], builder.opset):
                complaint = complaint_about(self._alone(builder.node))
            raise (Refusal(f"the node is not valid: {complaint}") if complaint else _crash(builder, error)) from error
        for each in results:
            if isinstance(each, Tensor) and each.dtype.kind in "Oc" and not each.is_constant:
                raise Refusal("it gives strings or complex numbers, which the HTP has no type for", CPU_CURE)
            if isinstance(each, Tensor) and callable(each.content) and not any(subgraphs(builder.node)):
                self.model.budget.admit_constant(each, [*inputs, *keywords.values()])
        return results

    def _without_builder(self, node: "pb.NodeProto", opset: int, attributes: Attributes) -> Sequence[Any]:
        schema = schema_of(node.op_type, node.domain, opset)
        if has_function(schema) and node.op_type not in REASON_OF:
            inputs = [self.get(name) for name in node.input]
            return self._call(standard_function(schema, node, opset, inputs), node, attributes)
        if schema is not None and node.op_type not in RANDOM_OPS:
            folded = fold_with_onnx(self.model, node, self.opsets, [self.peek(name) for name in node.input])
            if folded is not None:
                return folded
        raise no_builder(node.domain, node.op_type)

    def _call(self, function: "pb.FunctionProto", node: "pb.NodeProto", given: Attributes) -> Sequence[Any]:
        arguments = {**{each.name: each for each in function.attribute_proto}, **given}
        values = dict.fromkeys(function.input) | dict(zip(function.input, map(self.get, node.input)))
        opsets = {**self.opsets, **opsets_of(function.opset_import)}
        body = Scope(self.model, opsets, ChainMap(values), arguments, self.depth + 1)
        wanted = [inner if outer else "" for inner, outer in zip(function.output, node.output)]
        return body.run_nodes(function.node, wanted)


def _misuse(builder: OpBuilder, inputs: list[Value], keywords: dict[str, Any]) -> str:
    """How the node's inputs and attributes fail to fit the builder's signature, if they do."""
    signature = inspect.signature(builder.build)
    try:
        given = signature.bind(*inputs, **keywords).arguments
    except TypeError as error:
        return str(error).replace("keyword argument", "attribute").replace("positional arguments", "inputs")
    tensors = (name for name, parameter in signature.parameters.items() if parameter.annotation is Tensor)
    return "; ".join(f"{name!r} must be a tensor" for name in tensors if isinstance(given.get(name, ()), list | None))


def _crash(builder: OpBuilder, error: Exception) -> BuilderCrash:
    node, op = origin_of(builder.node)
    module = type(builder).__module__
    owner = "qnnconv" if module.partition(".")[0] in ("qnnconv", STANDARD_BUILDERS) else f"the plug-in {module!r}"
    place = traceback.extract_tb(error.__traceback__)[-1]
    return BuilderCrash(
        f"the builder of {op} crashed on node {node!r}: {error!r} at {place.filename}:{place.lineno}. "
        f"This is a bug in {owner}, so please report it. With -o FILE.onnx, --cpu-nodes keeps a node on the CPU"
    )
