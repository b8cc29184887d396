"""The last step of lowering: every tensor takes the type that it has on the chip."""

from qnnconv.chips import Soc
from qnnconv.errors import QnnconvError
from qnnconv.graph import Graph, Tensor
from qnnconv.graph.types import storage_type

CASTS = ("Cast", "CastIn", "CastOut")


def assign_storage(graph: Graph, soc: Soc) -> None:
    order = graph.order()
    for tensor in order:
        if tensor.name is None:
            tensor.dtype = storage_type(tensor.dtype)
    if not soc.fp16 and any(tensor.is_float for tensor in order):
        raise QnnconvError(f"{soc.name} has no fp16 arithmetic. Quantize the model with --precision w8a8 or w8a16")
    for tensor in order:
        if tensor.op in CASTS and tensor.dtype == tensor.inputs[0].dtype:
            _drop_cast(graph, tensor)


def _drop_cast(graph: Graph, cast: Tensor) -> None:
    source = cast.inputs[0]
    if cast.name is None:
        graph.replace(cast, source)
    elif source.name is None and source.inputs:  # its producer can write the output itself
        source.name, cast.name = cast.name, None
        graph.outputs[graph.outputs.index(cast)] = source
        graph.replace(cast, source)
