"""The fourth stage, post-training quantization: FakeQuantize ops (QDQ pairs) mark which tensors become integers."""

from qnnconv.graph import Graph
from qnnconv.options import PRECISIONS
from qnnconv.passes.plan import Plan
from qnnconv.samples.samples import Samples


def quantize(graph: Graph, plan: Plan, samples: Samples) -> None:
    if plan.precision_of(graph) == PRECISIONS["fp16"]:
        return
    from qnnconv.passes.quantize.calibrating import calibrate
    from qnnconv.passes.quantize.decoders import calibrate_decoder
    from qnnconv.passes.quantize.groups import layer_precisions
    from qnnconv.passes.quantize.placement import insert_qdq

    seen, method = (calibrate_decoder if plan.decoder else calibrate)(graph, plan, samples)
    integer_only = bool(seen) and not plan.soc.fp16
    insert_qdq(graph, seen, layer_precisions(graph, plan), method, not plan.keeps_weights, integer_only)
