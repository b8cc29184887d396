"""Help from the onnx package for ops that have no builder. It is slow to import, so that happens only here."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from qnnconv.errors import Refusal
from qnnconv.frontend.builder import Value
from qnnconv.frontend.proto import pb
from qnnconv.frontend.wrapper import ModelWrapper
from qnnconv.graph import Tensor


def has_function(op: str, domain: str, opset: int) -> bool:
    schema = _schema(op, domain, opset)
    return schema is not None and (schema.has_function or schema.has_context_dependent_function)


def standard_function(
    node: "pb.NodeProto",
    domain: str,
    opset: int,
    attributes: "Mapping[str, pb.AttributeProto]",
    inputs: Sequence[Value],
) -> "pb.FunctionProto":
    """The body by which ONNX defines the node's op."""
    schema = _schema(node.op_type, domain, opset)
    dependent = schema.has_context_dependent_function
    versions = schema.context_dependent_function_opset_versions if dependent else schema.function_opset_versions
    version = max((each for each in versions if each <= opset), default=min(versions))
    try:
        if dependent:
            types = [_type_of(x).SerializeToString() for x in inputs]
            call = _resolved(node, attributes).SerializeToString()
            body = schema.get_context_dependent_function_with_opset_version(version, call, types)
        else:
            body = schema.get_function_with_opset_version(version)
    except Exception as error:  # the C++ side raises several kinds
        raise Refusal(f"the node is not valid: {error}") from None
    function = pb.FunctionProto.FromString(body)
    if not function.node:
        raise Refusal("ONNX does not define it for these types and attributes")
    function.attribute_proto.extend(a.default_value for a in schema.attributes.values() if a.default_value.name)
    return function


def fold_with_onnx(
    model: ModelWrapper,
    node: "pb.NodeProto",
    opsets: Mapping[str, int],
    attributes: "Mapping[str, pb.AttributeProto]",
    inputs: Sequence[Value],
) -> list[Tensor] | None:
    """The outputs of a standard node over constants, by ONNX's reference implementation. None if it cannot say."""
    schema = _schema(node.op_type, node.domain, opsets.get(node.domain, 1))
    given = {name: x for name, x in zip(node.input, inputs) if x is not None}
    if schema is None or node.op_type.startswith(("Random", "Bernoulli", "Multinomial")):
        return None
    feeds = {name: x.value.astype(x.dtype) for name, x in given.items() if isinstance(x, Tensor) and x.is_constant}
    if len(feeds) < len(given):
        return None
    from onnx.reference import ReferenceEvaluator

    try:
        results = ReferenceEvaluator(_resolved(node, attributes), opsets=dict(opsets)).run(None, feeds)
    except Exception:  # it lacks some ops and some of their cases
        return None
    return [model.constant(np.asarray(result)) for result in results]


def _schema(op: str, domain: str, opset: int) -> Any:
    from onnx import defs

    return defs.get_schema(op, opset, domain) if defs.has(op, opset, domain) else None


def _type_of(value: Value) -> "pb.TypeProto":
    from onnx import helper

    if isinstance(value, list):
        return helper.make_sequence_type_proto(_type_of(value[0] if value else None))
    if value is None:
        return pb.TypeProto()
    return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(value.dtype), value.shape)


def _resolved(node: "pb.NodeProto", attributes: "Mapping[str, pb.AttributeProto]") -> "pb.NodeProto":
    """The node with references to a function's attributes filled in."""
    plain = pb.NodeProto(op_type=node.op_type, domain=node.domain, input=node.input, output=node.output)
    for name, attribute in attributes.items():
        plain.attribute.append(attribute)
        plain.attribute[-1].name = name
    return plain
