"""A node's attributes as Python values."""

from collections.abc import Mapping
from typing import Any, TypeAlias

from qnnconv.errors import Refusal
from qnnconv.frontend.proto import pb
from qnnconv.frontend.topology import standard_domain
from qnnconv.frontend.wrapper import ModelWrapper

Attributes: TypeAlias = "Mapping[str, pb.AttributeProto]"
# The field that holds the value, by AttributeProto.AttributeType.
_FIELDS = {1: "f", 2: "i", 3: "s", 4: "t", 5: "g", 6: "floats", 7: "ints", 8: "strings", 11: "sparse_tensor", 13: "tp"}


def attributes_of(node: "pb.NodeProto", arguments: "Attributes | None") -> Attributes:
    """By name. In a function's body, some refer to the call's `arguments`, and are absent if those are."""
    found = {a.name: (arguments or {}).get(a.ref_attr_name) if a.ref_attr_name else a for a in node.attribute}
    return {name: attribute for name, attribute in found.items() if attribute is not None}


def attribute_value(attribute: "pb.AttributeProto", model: ModelWrapper) -> Any:
    field = _FIELDS.get(attribute.type)
    if field is None:
        raise Refusal(f"attribute {attribute.name!r} has no known type")
    value = getattr(attribute, field)
    if field in ("t", "sparse_tensor"):
        return model.stored(value)
    return [_as_text(each) for each in value] if field in ("floats", "ints", "strings") else _as_text(value)


def _as_text(value: Any) -> Any:
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def resolved(node: "pb.NodeProto", attributes: Attributes) -> "pb.NodeProto":
    """A copy of the node with references to a function's attributes filled in."""
    domain = standard_domain(node.domain)
    plain = pb.NodeProto(op_type=node.op_type, domain=domain, input=node.input, output=node.output)
    for name, attribute in attributes.items():
        plain.attribute.append(attribute)
        plain.attribute[-1].name = name
    return plain
