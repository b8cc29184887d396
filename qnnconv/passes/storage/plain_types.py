"""The last step of lowering: every tensor takes the type that it has on the chip."""

from qnnconv.graph import Graph, Tensor
from qnnconv.graph.types import storage_type

CASTS = ("Cast", "CastIn", "CastOut")


def assign_plain_types(graph: Graph) -> None:
    exact = {_own_constant(graph, y) for y in graph.outputs if y.inputs[0].is_constant and y.dtype.itemsize >= 4}
    order = graph.order()
    for tensor in order:
        if tensor.name is None and tensor.encoding is None and tensor not in exact and not _is_reshaped_input(tensor):
            tensor.dtype = storage_type(tensor.dtype)
    for tensor in order:
        if tensor.op in CASTS and tensor.dtype == tensor.inputs[0].dtype:
            _drop_cast(graph, tensor)


def _own_constant(graph: Graph, output: Tensor) -> Tensor:
    """A constant output is stored in the output's type, so that it loses nothing."""
    shared = output.inputs[0]
    graph.replace(shared, own := graph.lazy_constant(shared.shape, output.dtype, lambda: shared.value), [output])
    return own


def _is_reshaped_input(tensor: Tensor) -> bool:
    return tensor.op == "Reshape" and tensor.inputs[0].op == "Input"


def _drop_cast(graph: Graph, cast: Tensor) -> None:
    source = cast.inputs[0]
    if cast.name is None:
        graph.replace(cast, source)
    elif source.name is None and source.inputs:  # its producer can write the output itself
        source.name, cast.name = cast.name, None
        graph.outputs[graph.outputs.index(cast)] = source
        graph.replace(cast, source)
