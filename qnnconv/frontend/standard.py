"""Help from the onnx package for ops that have no builder. It is slow to import, so that happens only on demand."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from qnnconv.errors import Refusal
from qnnconv.frontend.builder import Value
from qnnconv.frontend.inference import type_of
from qnnconv.frontend.proto import pb
from qnnconv.frontend.wrapper import ModelWrapper
from qnnconv.graph import Tensor


def schema_of(op: str, domain: str, opset: int) -> Any:
    from onnx import defs

    return defs.get_schema(op, opset, domain) if defs.has(op, opset, domain) else None


def has_function(schema: Any) -> bool:
    return schema is not None and (schema.has_function or schema.has_context_dependent_function)


def standard_function(schema: Any, node: "pb.NodeProto", opset: int, inputs: Sequence[Value]) -> "pb.FunctionProto":
    """The body by which ONNX defines the node's op."""
    dependent = schema.has_context_dependent_function
    versions = schema.context_dependent_function_opset_versions if dependent else schema.function_opset_versions
    version = max((each for each in versions if each <= opset), default=min(versions))
    if not schema.min_input <= len(inputs) <= schema.max_input:
        raise Refusal(f"the node is not valid: it has {len(inputs)} inputs")
    try:
        if dependent:
            types = [type_of(x).SerializeToString() for x in inputs]
            body = schema.get_context_dependent_function_with_opset_version(version, node.SerializeToString(), types)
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
    model: ModelWrapper, node: "pb.NodeProto", opsets: Mapping[str, int], inputs: Sequence[Any]
) -> list[Tensor] | None:
    """The outputs of a standard node over constants, by ONNX's reference implementation. None if it cannot say."""
    given = {name: x for name, x in zip(node.input, inputs) if x is not None}
    if not all(isinstance(x, Tensor) and x.is_constant for x in given.values()):
        return None
    from onnx.reference import ReferenceEvaluator

    feeds = {name: x.value.astype(x.dtype) for name, x in given.items()}
    try:
        results = [np.asarray(result) for result in ReferenceEvaluator(node, opsets=dict(opsets)).run(None, feeds)]
    except Exception:  # it lacks some ops and some of their cases
        return None
    return [model.constant(result, object if result.dtype.kind in "SU" else None) for result in results]
