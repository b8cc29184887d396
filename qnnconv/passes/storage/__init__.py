"""The last stage: each tensor takes the type that it has on the chip, which is integer codes, fp16 or int32."""

from qnnconv.graph import Graph, Tensor, Trait
from qnnconv.graph.rewrite import rewrite
from qnnconv.graph.types import storage_type
from qnnconv.passes.plan import Plan
from qnnconv.passes.storage import windows
from qnnconv.passes.storage.assign import assign_codes
from qnnconv.passes.storage.input_limits import mark_input_limits
from qnnconv.passes.storage.refusals import refuse_float_arithmetic, refuse_rank_5_integers
from qnnconv.samples.samples import Samples


def assign_storage(graph: Graph, plan: Plan, samples: Samples) -> None:
    assign_codes(graph, plan.soc)
    mark_input_limits(graph, samples)
    rewrite(graph, windows.rules, once=True)
    exact = {_own_constant(graph, y) for y in graph.outputs if y.inputs[0].is_constant and y.dtype.itemsize >= 4}
    order = graph.order()
    for tensor in order:
        is_reshaped_input = tensor.op == "Reshape" and tensor.inputs[0].op == "Input"
        if tensor.name is None and tensor.encoding is None and tensor not in exact and not is_reshaped_input:
            tensor.dtype = storage_type(tensor.dtype)
    for tensor in order:
        if tensor.is_a(Trait.CAST) and tensor.dtype == tensor.inputs[0].dtype:
            _drop_cast(graph, tensor)
    refuse_rank_5_integers(graph)
    refuse_float_arithmetic(graph, plan.soc)


def _own_constant(graph: Graph, output: Tensor) -> Tensor:
    """A constant output is stored in the output's type, so that it loses nothing."""
    shared = output.inputs[0]
    own = graph.lazy_constant(shared.shape, output.dtype, lambda: shared.value)
    graph.replace(shared, own, [output])
    return own


def _drop_cast(graph: Graph, cast: Tensor) -> None:
    source = cast.inputs[0]
    if cast.name is None:
        graph.replace(cast, source)
    elif source.name is None and source.inputs:  # its producer can write the output itself
        source.name, cast.name = cast.name, None
        graph.outputs[graph.outputs.index(cast)] = source
        graph.replace(cast, source)
