"""Names that are not UTF-8, as tools on Windows code pages write them. Protobuf gives those as bytes."""

from collections.abc import Iterable, Iterator
from typing import Any

from qnnconv.frontend.proto import pb
from qnnconv.frontend.topology import subgraphs


def with_text_names(model: "pb.ModelProto") -> "pb.ModelProto":
    """The model, or if it needs that, a copy in which each stray byte is spelt like \\xe9."""
    names = [each.domain for each in model.opset_import] + list(_names(model.graph))
    for function in model.functions:
        names += (function.name, function.domain, *(each.domain for each in function.opset_import))
        names += (*function.input, *_node_names(function.node))
    if bytes not in set(map(type, names)):
        return model
    copy = pb.ModelProto()
    copy.CopyFrom(model)
    _repair(copy)
    return copy


def _names(graph: "pb.GraphProto") -> Iterator[str]:
    for info in (*graph.input, *graph.output):
        yield info.name
        yield from (dim.dim_param for dim in info.type.tensor_type.shape.dim)
    for stored in graph.initializer:
        yield stored.name
        yield from (entry.value for entry in stored.external_data)
    yield from _node_names(graph.node)


def _node_names(nodes: "Iterable[pb.NodeProto]") -> Iterator[str]:
    for node in nodes:
        yield from (node.name, node.op_type, node.domain, *node.input, *node.output)
        yield from (attribute.name for attribute in node.attribute)
        for inner in subgraphs(node):
            yield from _names(inner)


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
