"""Inputs and outputs in the layout and type that the chip computes in, for apps that can supply those."""

from collections.abc import Mapping, Sequence

import numpy as np

from qnnconv.errors import UsageError
from qnnconv.graph import Array, Graph, Tensor, Trait
from qnnconv.graph.encoding import Encoding
from qnnconv.graph.rewrite import Rules, rewrite
from qnnconv.graph.types import FLOAT16
from qnnconv.passes.canonicalize import movement
from qnnconv.passes.optimize import layout
from qnnconv.passes.plan import Plan
from qnnconv.passes.quantize.io_codes import expose_input_codes, expose_output_codes
from qnnconv.samples.arrays import Port

TO_NHWC, TO_NCHW = (0, 2, 3, 1), (0, 3, 1, 2)
_REARRANGING = (Trait.VIEW, "SpaceToDepth", "DepthToSpace", "Slice", "Pad")


def change_io(graph: Graph, plan: Plan) -> None:
    if plan.io_layout == "nhwc":
        _put_channels_last(graph)
    if plan.io_type == "float16":
        for port in (*graph.inputs, *graph.outputs):
            port.dtype = FLOAT16 if port.is_float else port.dtype
    elif plan.io_type == "quantized" and not _expose_codes(graph):
        raise UsageError("--io-type quantized needs a model that is quantized at an input or an output")


def to_binary(feeds: Mapping[str, Array], ports: Sequence[Port], plan: Plan) -> dict[str, Array]:
    """The model's inputs as the binary takes them."""
    arrays = {}
    for port in ports:
        array = feeds[port.name]
        array = array.transpose(TO_NHWC) if plan.io_layout == "nhwc" and array.ndim == 4 else array
        if port.scale and array.dtype.kind == "f":
            limits = np.iinfo(port.dtype)
            codes = np.rint(array.astype(np.float32) / port.scale) - port.offset
            array = codes.clip(limits.min, limits.max).astype(port.dtype)
        arrays[port.name] = array
    return arrays


def from_binary(array: Array, port: Port, plan: Plan, is_float: bool) -> Array:
    """One of the binary's outputs as the model gives it, which may be as a float where the binary has codes."""
    if port.scale and is_float:
        array = (array.astype(np.float32) + port.offset) * port.scale
    return array.transpose(TO_NCHW) if plan.io_layout == "nhwc" and array.ndim == 4 else array


def _put_channels_last(graph: Graph) -> None:
    for at, old in enumerate(list(graph.inputs)):
        if old.rank == 4:
            graph.add_input(str(old.name), tuple(old.shape[axis] for axis in TO_NHWC), old.dtype)
            new = graph.inputs[at] = graph.inputs.pop()
            for cast in list(old.readers):
                graph.replace(cast, cast.with_inputs(new).transpose(TO_NCHW))
    for at, old in enumerate(list(graph.outputs)):
        if old.rank == 4:
            graph.add_output(str(old.name), old.inputs[0].transpose(TO_NHWC), old.dtype)
            graph.outputs[at], old.name = graph.outputs.pop(), None
            graph.fresh.append(old)
    rewrite(graph, Rules(movement.merges, layout.past_transposes), once=True)
    rewrite(graph, Rules(movement.merges, movement.rules))
    graph.notes.append("inputs and outputs of rank 4 are channels-last")


def _expose_codes(graph: Graph) -> bool:
    """Give inputs and outputs the integer type of a FakeQuantize beside them. Returns whether there was any."""
    exposed = False
    for port in list(graph.inputs):
        if port.is_float and port.has_one_reader and (encoding := _encoding_ahead(*port.readers)):
            expose_input_codes(graph, port, encoding)
            exposed = True
    for port in list(graph.outputs):
        if port.is_float and (encoding := _encoding_behind(port.inputs[0])):
            expose_output_codes(graph, port, encoding)
            exposed = True
    return exposed


def _encoding_ahead(x: Tensor) -> Encoding | None:
    while x.has_one_reader and (x.op == "CastIn" or x.is_a(*_REARRANGING)):
        (x,) = x.readers
    return x.params["encoding"].with_sign(False) if x.op == "FakeQuantize" else None


def _encoding_behind(x: Tensor) -> Encoding | None:
    while x.is_a(*_REARRANGING):
        x = x.inputs[0]
    return x.params["encoding"].with_sign(False) if x.op == "FakeQuantize" else None
