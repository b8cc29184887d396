"""A node's attributes as Python values."""

from collections.abc import Mapping
from typing import Any, TypeAlias

from qnnconv.errors import Refusal
from qnnconv.frontend.proto import pb
from qnnconv.frontend.topology import standard_domain
from qnnconv.frontend.wrapper import ModelWrapper

Attributes: TypeAlias = "Mapping[str, pb.AttributeProto]"


def attributes_of(node: "pb.NodeProto", arguments: "Attributes | None") -> Attributes:
    """By name. In a function's body, some refer to the call's `arguments`, and are absent if those are."""
    found = {a.name: (arguments or {}).get(a.ref_attr_name) if a.ref_attr_name else a for a in node.attribute}
    return {name: attribute for name, attribute in found.items() if attribute is not None}


def attribute_value(attribute: "pb.AttributeProto", model: ModelWrapper) -> Any:
    match attribute.type:
        case pb.AttributeProto.INT:
            return attribute.i
        case pb.AttributeProto.INTS:
            return list(attribute.ints)
        case pb.AttributeProto.FLOAT:
            return attribute.f
        case pb.AttributeProto.FLOATS:
            return list(attribute.floats)
        case pb.AttributeProto.STRING:
            return attribute.s.decode(errors="replace")
        case pb.AttributeProto.STRINGS:
            return [each.decode(errors="replace") for each in attribute.strings]
        case pb.AttributeProto.TENSOR:
            return model.stored(attribute.t)
        case pb.AttributeProto.SPARSE_TENSOR:
            return model.stored(attribute.sparse_tensor)
        case pb.AttributeProto.GRAPH:
            return attribute.g
        case pb.AttributeProto.TYPE_PROTO:
            return attribute.tp
    raise Refusal(f"attribute {attribute.name!r} has no known type")


def resolved(node: "pb.NodeProto", attributes: Attributes) -> "pb.NodeProto":
    """A copy of the node with references to a function's attributes filled in."""
    domain = standard_domain(node.domain)
    plain = pb.NodeProto(op_type=node.op_type, domain=domain, input=node.input, output=node.output)
    for name, attribute in attributes.items():
        plain.attribute.append(attribute)
        plain.attribute[-1].name = name
    return plain
