"""ONNX's checker and shape inference. They are slow to load, so they are asked only once something has gone wrong."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, Concatenate, NamedTuple, ParamSpec, TypeVar

from qnnconv.errors import QnnconvError
from qnnconv.frontend.builder import Value
from qnnconv.frontend.proto import pb
from qnnconv.frontend.reader import Model, opsets_of
from qnnconv.frontend.topology import all_nodes, standard_domain
from qnnconv.frontend.weights import tensor_type
from qnnconv.graph import Tensor

SHAPE_SIZED = 64  # elements; larger constants do not decide shapes
P = ParamSpec("P")
R = TypeVar("R")


class Opaque(NamedTuple):
    """A value that builders cannot work with, and what is known of its type."""

    type: "pb.TypeProto"


def type_of(value: "Value | Opaque") -> "pb.TypeProto":
    if isinstance(value, Opaque):
        return value.type
    if isinstance(value, list):
        item = type_of(value[0] if value else None)
        if len({x.shape for x in value}) > 1:
            item.tensor_type.ClearField("shape")
        return pb.TypeProto(sequence_type=pb.TypeProto.Sequence(elem_type=item))
    return pb.TypeProto() if value is None else tensor_type(value.shape, value.dtype)


def one_node_model(node: "pb.NodeProto", opsets: Mapping[str, int], values: Mapping[str, Any]) -> "pb.ModelProto":
    """`values` are those that the node reads."""
    import onnx

    model = pb.ModelProto(ir_version=onnx.IR_VERSION, graph=pb.GraphProto(name="one", node=[node]))
    model.opset_import.extend(pb.OperatorSetIdProto(domain=domain, version=each) for domain, each in opsets.items())
    for name, value in values.items():
        if isinstance(value, Tensor) and value.is_constant and value.size <= SHAPE_SIZED and value.dtype.kind in "biuf":
            model.graph.initializer.append(onnx.numpy_helper.from_array(value.value.astype(value.dtype), name))
        else:
            model.graph.input.add(name=name, type=type_of(value))
    return model


def inferred_types(model: "pb.ModelProto") -> "dict[str, pb.TypeProto] | None":
    """The types of the nodes' outputs by name, as far as ONNX can tell. None if it rejects the inputs' shapes."""
    try:
        inferred = _checked_and_inferred(model)
    except Exception as error:  # the C++ side raises several kinds
        return None if "[ShapeInferenceError]" in str(error).partition("op_type")[2] else {}
    return {info.name: info.type for info in inferred.graph.value_info}


def complaint_about(model: "pb.ModelProto") -> str:
    """What ONNX finds wrong with a model's nodes and types, if anything."""
    try:
        _checked_and_inferred(model, check_type=True)
    except Exception as error:
        return " ".join(str(error).split())[:500]
    return ""


def diagnosed(work: Callable[Concatenate[Model, P], R]) -> Callable[Concatenate[Model, P], R]:
    """Passes take a valid model for granted. If one trips over an invalid model, say what is wrong with that."""

    @functools.wraps(work)
    def run(model: Model, /, *args: P.args, **keywords: P.kwargs) -> R:
        try:
            return work(model, *args, **keywords)
        except (QnnconvError, OSError, MemoryError):
            raise
        except Exception as error:
            if complaint := complaint_about(model.proto):
                raise QnnconvError(f"the model is invalid: {complaint}") from error
            raise

    return run


def _checked_and_inferred(model: "pb.ModelProto", check_type: bool = False) -> "pb.ModelProto":
    import onnx

    context, names = onnx.checker.C.CheckerContext(), onnx.checker.C.LexicalScopeContext()
    context.ir_version = onnx.IR_VERSION
    bodies = [(function.opset_import, function.node) for function in model.functions]
    for imports, nodes in [(model.opset_import, model.graph.node), *bodies]:
        context.opset_imports = opsets_of(imports)
        for node in all_nodes(nodes):  # inference may crash on a malformed one
            bare = pb.NodeProto(name=node.name, op_type=node.op_type, domain=standard_domain(node.domain))
            bare.input.extend(node.input)
            bare.output.extend(node.output)
            bare.attribute.extend(map(_without_contents, node.attribute))
            onnx.checker.check_node(bare, context, names)
    return onnx.shape_inference.infer_shapes(model, check_type=check_type, strict_mode=True)


def _without_contents(attribute: "pb.AttributeProto") -> "pb.AttributeProto":
    """Subgraphs are emptied, as the checker rejects those that are unsorted or that read outer names."""
    if not attribute.HasField("g"):
        return attribute
    return pb.AttributeProto(name=attribute.name, type=attribute.type, g=pb.GraphProto(name="empty"))
