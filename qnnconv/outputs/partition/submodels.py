"""A part as an ONNX model of its own, and the nodes that fit a binary's inputs and outputs to the model's."""

import dataclasses
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from qnnconv.frontend.proto import pb
from qnnconv.frontend.reader import Model
from qnnconv.frontend.topology import initializers
from qnnconv.frontend.weights import tensor_type, type_code
from qnnconv.frontend.wrapper import as_binary_port, is_port_type
from qnnconv.graph import Array, Tensor
from qnnconv.graph.names import NamePool
from qnnconv.outputs.partition.grouping import Part
from qnnconv.outputs.partition.support import SupportAnalysis
from qnnconv.samples.arrays import Port


class Crossing(NamedTuple):
    """A tensor as the model has it, and as a binary does. The two share a name only if they are alike."""

    outer: Port
    inner: Port


def submodel(support: SupportAnalysis, part: Part) -> tuple[Model, list[Crossing], list[Crossing]]:
    """The model, its inputs and its outputs."""
    source = support.source.proto
    proto = pb.ModelProto(ir_version=source.ir_version, opset_import=source.opset_import, functions=source.functions)
    if not any(each.domain in ("", "ai.onnx") for each in source.opset_import):
        proto.opset_import.add(version=13)
    graph = proto.graph
    inputs, outputs = ([_crossing(support, name) for name in names] for names in (part.inputs, part.outputs))
    graph.input.extend(value_info(each.inner) for each in inputs)
    graph.output.extend(value_info(each.inner) for each in outputs)
    for outer, inner in inputs:
        adapt(graph, inner, outer, support.names)
    _add_constants(graph, support, {name for at in part.nodes for name in support.reads[at]})
    graph.node.extend(support.nodes[at] for at in part.nodes)
    for outer, inner in outputs:
        adapt(graph, outer, inner, support.names)
    return Model(proto, support.source.path), inputs, outputs


def adapt(graph: "pb.GraphProto", source: Port, target: Port, names: NamePool) -> None:
    """Add the nodes that give `target` the values of `source`."""
    name = source.name
    if source.dtype != target.dtype:
        cast = names.get_unique_name("cast") if source.shape != target.shape else target.name
        node = graph.node.add(op_type="Cast", input=[name], output=[cast])
        name = cast
        node.attribute.add(name="to", type=pb.AttributeProto.INT, i=type_code(target.dtype))
    if source.shape != target.shape:
        graph.initializer.append(initializer(shape := names.get_unique_name("shape"), np.array(target.shape, np.int64)))
        graph.node.add(op_type="Reshape", input=[name, shape], output=[target.name])


def value_info(port: Port) -> "pb.ValueInfoProto":
    return pb.ValueInfoProto(name=port.name, type=tensor_type(port.shape, port.dtype))


def initializer(name: str, value: Array | Tensor) -> "pb.TensorProto":
    array = value.value.astype(value.dtype, copy=False) if isinstance(value, Tensor) else value
    if is_port_type(array.dtype):
        return pb.TensorProto(name=name, dims=array.shape, data_type=type_code(array.dtype), raw_data=array.tobytes())
    from onnx.numpy_helper import from_array

    return from_array(array, name)


def _crossing(support: SupportAnalysis, name: str) -> Crossing:
    tensor = support.tensor(name)
    assert tensor is not None
    outer = Port(name, tensor.shape, tensor.dtype)
    inner = as_binary_port(outer)
    return Crossing(
        outer, inner if inner == outer else dataclasses.replace(inner, name=support.names.get_unique_name(name))
    )


def _add_constants(graph: "pb.GraphProto", support: SupportAnalysis, names: Iterable[str]) -> None:
    """Weights come with the nodes that fold them, so that they stay on disk and keep their encodings.

    What was worked out from the shape of a run-time tensor comes as its value.
    """
    stored = initializers(support.source.proto.graph)
    stack, seen, copied = sorted(names), set[str](), set[int]()
    while stack:
        if (name := stack.pop()) in seen or (constant := support.constant(name)) is None:
            continue
        seen.add(name)
        at = support.producer.get(name)
        if name in stored and name not in support.fixed_inputs:
            is_dense = isinstance(stored[name], pb.TensorProto)
            (graph.initializer if is_dense else graph.sparse_initializer).append(stored[name])  # type: ignore[arg-type]
        elif at is not None and all(support.constant(each) is not None for each in support.reads[at]):
            copied.add(at)
            stack += support.reads[at]
        else:
            graph.initializer.append(initializer(name, constant))
    graph.node.extend(support.nodes[at] for at in sorted(copied))
