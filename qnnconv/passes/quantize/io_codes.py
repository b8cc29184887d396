"""Inputs and outputs that carry integer codes, so that the chip neither quantizes nor dequantizes them."""

from qnnconv.graph import Graph, Tensor
from qnnconv.graph.encoding import Encoding


def expose_input_codes(graph: Graph, port: Tensor, encoding: Encoding) -> Tensor:
    """Float input -> DequantizeLinear(integer input). Returns the DequantizeLinear."""
    (cast,) = port.readers
    codes = graph.add_input(str(port.name), port.shape, encoding.dtype).apply("CastIn", dtype=encoding.dtype)
    graph.inputs[graph.inputs.index(port)] = graph.inputs.pop()
    values = codes.apply("DequantizeLinear", encoding=encoding, dtype=cast.dtype)
    graph.replace(cast, values)
    return values


def expose_output_codes(graph: Graph, port: Tensor, encoding: Encoding) -> None:
    """Float output(y) -> integer output(QuantizeLinear(y))."""
    codes = port.inputs[0].apply("QuantizeLinear", encoding=encoding, dtype=encoding.dtype)
    with graph.at(port.origin):
        graph.add_output(str(port.name), codes, encoding.dtype)
    graph.outputs[graph.outputs.index(port)] = graph.outputs.pop()
    graph.rewire(port, ())
