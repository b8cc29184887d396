"""More than fp16, for the few tensors that need it."""

from qnnconv.graph import Graph
from qnnconv.graph.types import FP16_MAX
from qnnconv.graph.wide_inputs import is_wide_input
from qnnconv.passes.fp16.cancellation import prevent_cancellation
from qnnconv.passes.fp16.input_digits import input_halves
from qnnconv.passes.plan import Plan
from qnnconv.samples.samples import Samples

_MAX_WHOLE = 2.0**31  # what a Cast to int32 reads; larger values in a sample stand for infinity, as a mask's do


def keep_digits(graph: Graph, plan: Plan, samples: Samples) -> None:
    """Runs before the overflow check, which scales whatever this leaves beyond fp16's range."""
    if not plan.stays_float(graph):
        return
    readers = {x: list(x.readers) for x in graph.order() if is_wide_input(x) and plan.io_type == "model"}
    prevent_cancellation(graph, plan, samples)
    ranges = samples.ranges(graph)
    for x, earlier in readers.items():
        peak = max(map(abs, ranges.get(str(x.inputs[0].name), (0, 0))))
        rounding = [y for y in earlier if y in x.readers and (y.is_float or y.op != "Cast")]
        if FP16_MAX < peak < _MAX_WHOLE and rounding:  # the HTP would saturate it before any factor could apply
            with graph.at(x.origin):
                whole = input_halves(x, peak).joined()
            graph.replace(x, whole, [y for y in rounding if y not in graph.order([whole])])
            graph.prune()
            graph.rewrites["read_input_beyond_fp16"] += 1
