"""Names that are not UTF-8, as tools on Windows code pages write them. Protobuf gives those as bytes."""

from collections.abc import Iterator
from typing import Any

from qnnconv.frontend.proto import pb
from qnnconv.frontend.topology import all_nodes, subgraphs


def with_text_names(model: "pb.ModelProto") -> "pb.ModelProto":
    """The model, or if it needs that, a copy in which each stray byte is spelt like \\xe9."""
    if bytes not in set(map(type, _names(model))):
        return model
    copy = pb.ModelProto()
    copy.CopyFrom(model)
    _repair(copy)
    return copy


def _names(model: "pb.ModelProto") -> Iterator[str]:
    """The strings that translation reads. Looking at these is much quicker than `_repair`'s walk over every field."""
    nodes = list(all_nodes([*model.graph.node, *(node for function in model.functions for node in function.node)]))
    yield from (each.domain for each in model.opset_import)
    for function in model.functions:
        yield from (function.name, function.domain, *function.input, *(each.domain for each in function.opset_import))
    for node in nodes:
        yield from (node.name, node.op_type, node.domain, *node.input, *node.output, *(a.name for a in node.attribute))
    for graph in (model.graph, *(inner for node in nodes for inner in subgraphs(node))):
        for info in (*graph.input, *graph.output):
            yield from (info.name, *(dim.dim_param for dim in info.type.tensor_type.shape.dim))
        for stored in graph.initializer:
            yield from (stored.name, *(entry.value for entry in stored.external_data))


def _repair(message: Any) -> None:
    for field in message.DESCRIPTOR.fields:
        if field.type not in (field.TYPE_STRING, field.TYPE_MESSAGE):
            continue
        value = getattr(message, field.name)
        if isinstance(value, bytes):
            setattr(message, field.name, _text(value))
        elif hasattr(value, "extend"):
            for index, item in enumerate(value):
                if isinstance(item, bytes):
                    value[index] = _text(item)
                elif field.type == field.TYPE_MESSAGE:
                    _repair(item)
        elif field.type == field.TYPE_MESSAGE and message.HasField(field.name):
            _repair(value)


def _text(name: bytes) -> str:
    return name.decode(errors="backslashreplace")
