"""A lowered graph as an ONNX file, to look at in Netron. Its nodes are QNN's ops, so nothing runs it."""

from pathlib import Path

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from qnnconv import __version__
from qnnconv.files import PathLike
from qnnconv.frontend.proto import pb
from qnnconv.graph import Graph, Tensor
from qnnconv.graph.names import NamePool
from qnnconv.sdk.nodes import describe_node
from qnnconv.sdk.tensors import constant_bytes

DOMAIN, FORMAT_VERSION = "qnn", 1
MAX_SHOWN = 4096  # elements; of a larger constant only the shape and type are written


def dump_graph(graph: Graph, path: PathLike) -> None:
    order = graph.order([*graph.inputs, *graph.outputs])
    pool = NamePool(x.name for x in order if x.name is not None)
    names = {x: x.name or pool.get_unique_name("constant" if x.is_constant else x.op) for x in order}
    constants = [x for x in order if x.is_constant]
    body = helper.make_graph(
        [_node(y, names) for y in order if y.inputs],
        graph.name,
        [_info(x, names[x]) for x in graph.inputs],
        [_info(y, names[y]) for y in graph.outputs],
        [_stored(x, names[x]) for x in constants if x.size <= MAX_SHOWN],
        value_info=[_info(x, names[x]) for x in order if x.name is None],
        sparse_initializer=[_left_out(x, names[x]) for x in constants if x.size > MAX_SHOWN],
        doc_string=f"The values of constants with over {MAX_SHOWN} elements are left out.",
    )
    opsets = [helper.make_opsetid(DOMAIN, FORMAT_VERSION)]
    model = helper.make_model(
        body, opset_imports=opsets, ir_version=10, producer_name="qnnconv", producer_version=__version__
    )
    Path(path).write_bytes(model.SerializeToString())


def _node(y: Tensor, names: dict[Tensor, str]) -> "pb.NodeProto":
    op, params = describe_node(y)
    source = f"From the ONNX node {y.origin.node!r} ({y.origin.op})" if y.origin else None
    attributes = {key: values if dims else values[0] for key, (_, dims, values) in params.items()}
    node = helper.make_node(op, [names[x] for x in y.inputs], [names[y]], names[y], source, DOMAIN)
    node.attribute.extend(helper.make_attribute(key, value) for key, value in attributes.items())
    return node


def _info(x: Tensor, name: str) -> "pb.ValueInfoProto":
    encoding, text = x.encoding, ""
    if encoding is not None:
        detail = f"scale {encoding.scale:.6g}, zero point {encoding.zero_point}" if encoding.per_tensor else "per axis"
        text = f"{encoding.bits} bits, {detail}"
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape or (1,), text)


def _stored(x: Tensor, name: str) -> "pb.TensorProto":
    return numpy_helper.from_array(np.frombuffer(constant_bytes(x), x.dtype).reshape(x.shape or (1,)), name)


def _left_out(x: Tensor, name: str) -> "pb.SparseTensorProto":
    indices = helper.make_tensor("", TensorProto.INT64, [0], [])
    return helper.make_sparse_tensor(numpy_helper.from_array(np.zeros(0, x.dtype), name), indices, x.shape)
