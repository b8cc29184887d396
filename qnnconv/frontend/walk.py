"""The one forward walk over ONNX nodes: those of the model, of a subgraph, or of a function's body."""

import inspect
from collections import ChainMap
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from qnnconv.errors import Obstacle, QnnconvError, Refusal, UnsupportedModel
from qnnconv.frontend.attributes import Attributes, attribute_value, attributes_of, resolved
from qnnconv.frontend.builder import OpBuilder, Value, builders
from qnnconv.frontend.conditional import InvalidPath
from qnnconv.frontend.inference import Opaque, inferred_types, static_shape
from qnnconv.frontend.limits import OverLimit, require_depth
from qnnconv.frontend.proto import pb
from qnnconv.frontend.reader import NEWEST_OPSET, opsets_of
from qnnconv.frontend.standard import fold_with_onnx, has_function, schema_of, standard_function
from qnnconv.frontend.topology import function_key, needed_nodes, origin_of, reads, standard_domain, subgraphs
from qnnconv.frontend.unsupported import CPU_CURE, REASON_OF, no_builder
from qnnconv.frontend.weights import element_type
from qnnconv.frontend.wrapper import ModelWrapper
from qnnconv.graph import Tensor


class Blocked(Exception):
    """A node reads an Opaque value. The node that made it is the obstacle, not this one."""


class Scope:
    """The values that nodes can see, by name."""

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

    def store(self, graph: "pb.GraphProto") -> None:
        """Make a graph's initializers visible. Each becomes a tensor when it is first read."""
        self.values.update({each.name: each for each in graph.initializer})
        self.values.update({each.values.name: each for each in graph.sparse_initializer})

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
        inner.store(graph)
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
        try:
            shape, dtype = static_shape(type_), element_type(type_.tensor_type.elem_type)
            if shape is not None and dtype.kind in ("f" if floats_only else "biuf"):
                return self.model.placeholder(shape, dtype)
        except Refusal:
            pass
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
        model, values = self.model, {name: self._typed(name) for name in reads(node)}
        types = inferred_types(resolved(node, attributes_of(node, self.arguments)), self.opsets, values)
        dynamic = any(isinstance(x, Opaque) for x in values.values())
        if refusal is not None:
            if types is None and model.graph.condition is not None and not (dynamic or any(subgraphs(node))):
                raise InvalidPath(str(self._obstacle(node, Refusal(refusal.reason))))
            model.obstacles.append(self._obstacle(node, refusal))
        model.failures += 1
        model.stranded.update(dict.fromkeys(x for x in values.values() if isinstance(x, Tensor)))
        # Whole numbers that come from a dynamic shape are mostly that shape, and would fail again at its next use.
        known = types or (model.declared_types() if self.depth == 0 else {})
        return [self.stand_in(known.get(name, pb.TypeProto()), dynamic) for name in node.output]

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
        domain, op, attributes = standard_domain(node.domain), node.op_type, attributes_of(node, self.arguments)
        opset, builder = self.opsets.get(domain, 1), builders().get((domain, op))
        function = self.model.functions.get(function_key(node))
        # As in ONNX Runtime, an op goes before a function of its name. But our op may be newer than the model.
        if function is not None and (builder is None or node.overload or not (domain or schema_of(op, "", opset))):
            self.model.budget.foresee(self.model.budget.function_size(function_key(node)))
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
        except (QnnconvError, Blocked, MemoryError, OSError):
            raise
        except Exception as error:  # builders take a well-formed node for granted
            raise Refusal(f"the node is not valid: {_misuse(builder, inputs, keywords) or error}") from error
        results = result if isinstance(result, tuple) else (result,)
        for each in results:
            if not (each is None or isinstance(each, Tensor | list)):
                raise Refusal(f"the node is not valid: its builder gave {type(each).__name__}, not a tensor")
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
        if schema is not None and "random" not in REASON_OF.get(node.op_type, ""):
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
    """What is wrong with the node's number of inputs or its attributes' names, if anything."""
    try:
        inspect.signature(builder.build).bind(*inputs, **keywords)
    except TypeError as error:
        return str(error).replace("keyword argument", "attribute").replace("positional arguments", "inputs")
    return ""
