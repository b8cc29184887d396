"""The one forward walk over ONNX nodes: those of the model, of a subgraph, or of a function's body."""

import inspect
from collections import ChainMap
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from qnnconv.errors import Obstacle, Refusal
from qnnconv.frontend.builder import Value, builders
from qnnconv.frontend.proto import pb
from qnnconv.frontend.reader import opsets_of, standard_domain
from qnnconv.frontend.standard import fold_with_onnx, has_function, standard_function
from qnnconv.frontend.topology import needed_nodes, origin_of
from qnnconv.frontend.wrapper import ModelWrapper
from qnnconv.graph import Tensor

DEEPEST_NESTING = 64
CPU_CURE = "Use --cpu-fallback, or cut the graph before it with --outputs"


class Unknown(Exception):
    """Stands for the outputs of a node that could not be translated, and is raised on using one."""


class Scope:
    """The values that nodes can see, by name."""

    def __init__(
        self,
        model: ModelWrapper,
        opsets: Mapping[str, int],
        values: "ChainMap[str, Any] | None" = None,
        arguments: "Mapping[str, pb.AttributeProto] | None" = None,
        depth: int = 0,
    ) -> None:
        if depth > DEEPEST_NESTING:
            raise Refusal(f"functions and subgraphs are nested more than {DEEPEST_NESTING} deep")
        self.model, self.opsets, self.depth = model, opsets, depth
        self.values: ChainMap[str, Any] = ChainMap() if values is None else values
        self.arguments = arguments  # the attributes of the function call that this is the body of

    def store(self, graph: "pb.GraphProto") -> None:
        """Make a graph's initializers visible. Each becomes a tensor when it is first read."""
        self.values.update({each.name: each for each in graph.initializer})
        self.values.update({each.values.name: each for each in graph.sparse_initializer})

    def get(self, name: str) -> Value:
        if not name:
            return None
        owner = next(values for values in self.values.maps if name in values)
        if isinstance(value := owner[name], pb.TensorProto | pb.SparseTensorProto):
            value = owner[name] = self.model.stored(value)
        if value is Unknown:
            raise Unknown
        return value

    def run_graph(self, graph: "pb.GraphProto", *inputs: Value) -> list[Value]:
        """Translate a subgraph in line, and give its outputs."""
        inner = Scope(self.model, self.opsets, self.values.new_child(), self.arguments, self.depth + 1)
        inner.store(graph)
        inner.values.update(zip((info.name for info in graph.input), inputs))
        return inner.run_nodes(graph.node, [info.name for info in graph.output])

    def run_nodes(self, nodes: "Sequence[pb.NodeProto]", outputs: Sequence[str]) -> list[Value]:
        self.walk(needed_nodes(nodes, filter(None, outputs), self.values))
        return [self.get(name) for name in outputs]

    def walk(self, nodes: "Iterable[pb.NodeProto]") -> None:
        """A node that fails is noted and the walk goes on, so that all obstacles are found at once."""
        graph = self.model.graph
        caller = graph.origin
        for node in nodes:
            graph.origin = origin = origin_of(node) if caller is None or self.arguments is None else caller
            try:
                results = self._translate(node)
            except Unknown:
                results = [Unknown] * len(node.output)
            except Refusal as refusal:
                inside = "" if origin.op == node.op_type else f"in the {node.op_type} that it expands to, "
                self.model.obstacles.append(Obstacle(*origin, inside + refusal.reason, refusal.cure))
                results = [Unknown] * len(node.output)
            for name, result in zip(node.output, results):
                self.values[name] = result
                if self.depth == 0 and isinstance(result, Tensor):
                    graph.named[name] = result
        graph.origin = caller

    def _translate(self, node: "pb.NodeProto") -> Sequence[Any]:
        domain = standard_domain(node.domain)
        opset, builder = self.opsets.get(domain, 1), builders().get((domain, node.op_type))
        attributes = dict(self._attributes(node))
        own = self.model.functions.get((node.domain, node.op_type, node.overload))
        if builder is None and own is None and not has_function(node.op_type, domain, opset):
            return self._without_builder(node, attributes)
        inputs = [self.get(name) for name in node.input]
        if builder is None or (own is not None and domain in ("", "com.microsoft")):
            function = own or standard_function(node, domain, opset, attributes, inputs)
            return self._call(function, node, attributes, inputs)
        build = builder(self, node, opset).build
        keywords = {name: self._attribute_value(attribute) for name, attribute in attributes.items()}
        while inputs and inputs[-1] is None:
            inputs.pop()
        try:
            result = build(*inputs, **keywords)
        except (TypeError, ValueError, LookupError, AttributeError, ArithmeticError) as error:
            raise Refusal(f"the node is not valid: {_misuse(build, inputs, keywords) or error}") from error
        results = result if isinstance(result, tuple) else (result,)
        if any(node.output[len(results) :]):
            raise Refusal(f"only its first {len(results)} outputs can be computed")
        return results

    def _without_builder(self, node: "pb.NodeProto", attributes: "dict[str, pb.AttributeProto]") -> Sequence[Any]:
        refusal = Refusal(f"no builder takes {'.'.join(filter(None, (node.domain, node.op_type)))}", CPU_CURE)
        try:
            inputs = [self.get(name) for name in node.input]
        except Unknown:
            raise refusal from None
        folded = fold_with_onnx(self.model, node, self.opsets, attributes, inputs)
        if folded is None:
            raise refusal
        return folded

    def _call(
        self,
        function: "pb.FunctionProto",
        node: "pb.NodeProto",
        given: "dict[str, pb.AttributeProto]",
        inputs: list[Value],
    ) -> list[Value]:
        arguments = {each.name: each for each in function.attribute_proto} | given
        values = dict.fromkeys(function.input) | dict(zip(function.input, inputs))
        opsets = {**self.opsets, **opsets_of(function.opset_import)}
        body = Scope(self.model, opsets, ChainMap(values), arguments, self.depth + 1)
        return body.run_nodes(
            function.node, [inner if outer else "" for inner, outer in zip(function.output, node.output)]
        )

    def _attributes(self, node: "pb.NodeProto") -> "Iterable[tuple[str, pb.AttributeProto]]":
        for attribute in node.attribute:
            found = (self.arguments or {}).get(attribute.ref_attr_name) if attribute.ref_attr_name else attribute
            if found is not None:
                yield attribute.name, found

    def _attribute_value(self, attribute: "pb.AttributeProto") -> Any:
        if (field := _ATTRIBUTE_FIELDS.get(attribute.type)) is None:
            raise Refusal(f"attribute {attribute.name!r} has no known type")
        value = getattr(attribute, field)
        match field:
            case "s":
                return value.decode(errors="replace")
            case "strings":
                return [each.decode(errors="replace") for each in value]
            case "ints" | "floats":
                return list(value)
            case "t" | "sparse_tensor":
                return self.model.stored(value)
        return value


_ATTRIBUTE_FIELDS = {
    1: "f",
    2: "i",
    3: "s",
    4: "t",
    5: "g",
    6: "floats",
    7: "ints",
    8: "strings",
    11: "sparse_tensor",
    13: "tp",
}


def _misuse(build: Any, inputs: list[Value], keywords: dict[str, Any]) -> str:
    """What is wrong with the node's number of inputs or its attributes' names, if anything."""
    try:
        inspect.signature(build).bind(*inputs, **keywords)
    except TypeError as error:
        return str(error).replace("keyword argument", "attribute").replace("positional arguments", "inputs")
    return ""
