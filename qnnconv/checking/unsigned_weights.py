"""Keeping ONNX Runtime's integer products exact. Without VNNI, it saturates sums of uint8 times int8."""

from qnnconv.frontend.proto import pb
from qnnconv.graph.names import NamePool

# Among each op's inputs: the data's zero point, if it has one; the weights; and their zero point.
_PLACES = {
    "MatMulInteger": (2, 1, 3),
    "MatMulIntegerToFloat": (4, 1, 5),
    "DynamicQuantizeMatMul": (None, 1, 3),
    **dict.fromkeys(("QLinearConv", "QLinearMatMul", "QGemm"), (2, 3, 5)),
}


def make_weights_unsigned(graph: "pb.GraphProto") -> None:
    """Adds 128 to int8 weights that meet uint8 data, and to their zero point, in place."""
    if not any(node.op_type in _PLACES for node in graph.node):
        return
    types = {each.name: each.data_type for each in graph.initializer}
    types |= {n.output[-1]: pb.TensorProto.UINT8 for n in graph.node if n.op_type == "DynamicQuantizeLinear"}
    names = NamePool([*types, *(name for node in graph.node for name in (*node.input, *node.output))])
    added: list[pb.NodeProto] = []

    def emit(op: str, *inputs: str, to: int | None = None) -> str:
        attributes = [pb.AttributeProto(name="to", type=pb.AttributeProto.INT, i=to)] if to else []
        added.append(pb.NodeProto(op_type=op, input=inputs, output=[names.get_unique_name("u")], attribute=attributes))
        return added[-1].output[0]

    half = names.get_unique_name("half")
    for node in (node for node in graph.node if node.op_type in _PLACES):
        (data, weights, zero), inputs = _PLACES[node.op_type], [*node.input, *[""] * 5]
        is_unsigned = data is None or types.get(inputs[data]) == pb.TensorProto.UINT8
        has_known_zero = not inputs[zero] or inputs[zero] in types
        if is_unsigned and types.get(inputs[weights]) == pb.TensorProto.INT8 and has_known_zero:
            node.input.extend([""] * (zero + 1 - len(node.input)))
            for at in (weights, zero):
                shifted = emit("Add", emit("Cast", inputs[at], to=pb.TensorProto.INT32), half) if inputs[at] else half
                node.input[at] = emit("Cast", shifted, to=pb.TensorProto.UINT8)
    if added:
        graph.initializer.add(name=half, data_type=pb.TensorProto.INT32, int32_data=[128])
        graph.node.extend(added)  # ONNX Runtime sorts them
