"""The fourth stage, post-training quantization: FakeQuantize ops (QDQ pairs) mark which tensors become integers."""

from dataclasses import replace

from qnnconv.graph import Graph
from qnnconv.graph.overrides import FLOAT
from qnnconv.options import PRECISIONS
from qnnconv.passes.plan import Plan
from qnnconv.samples.samples import Samples


def quantize(graph: Graph, plan: Plan, samples: Samples) -> None:
    if not plan.soc.fp16 and (floats := [origin for origin, bits in graph.overrides.items() if bits == FLOAT]):
        if plan.precision_of(graph).activations:
            graph.overrides |= dict.fromkeys(floats, 16)
            graph.notes.append(
                f"{plan.soc.name} has no fp16, so the layers that --encodings keeps in float have 16 bits"
            )
        else:
            graph.overrides = {origin: bits for origin, bits in graph.overrides.items() if bits != FLOAT}
    ranging = plan
    if any(graph.overrides.values()) and not plan.precision_of(graph).activations:  # only those layers need ranges
        ranging = replace(plan, precision="w8a16", keeps_weights=True)
    if ranging.precision_of(graph) == PRECISIONS["fp16"]:
        return
    from qnnconv.passes.quantize.calibrating import calibrate
    from qnnconv.passes.quantize.decoders import calibrate_decoder
    from qnnconv.passes.quantize.groups import layer_precisions
    from qnnconv.passes.quantize.placement import insert_qdq

    seen, method = (calibrate_decoder if plan.decoder else calibrate)(graph, ranging, samples)
    integer_only = bool(seen) and not plan.soc.fp16
    insert_qdq(graph, seen, layer_precisions(graph, plan), method, not plan.keeps_weights, integer_only)
