"""The sixth stage: avoiding forms that the SDK has, but miscompiles, crashes on or wrongly rejects."""

from qnnconv.graph import Graph
from qnnconv.graph.ranges import Bounds
from qnnconv.graph.rewrite import Rules, rewrite
from qnnconv.passes import legalize
from qnnconv.passes.errata import barriers, floats, integers, layers, movement, quantized, tiling
from qnnconv.passes.plan import Plan
from qnnconv.samples.samples import Samples

_RULES = Rules(*(module.erratum for module in (floats, movement, barriers, layers, tiling, integers, quantized)))


def avoid_errata(graph: Graph, plan: Plan, samples: Samples) -> None:
    rewrite(graph, Rules(floats.clips, _RULES, legalize.OP_RULES))
    movement.add_live_op(graph)  # the clips may have left only constants
    # A guard wraps an op and keeps it, so it would match again if it saw its own result.
    rewrite(graph, Rules(floats.guards, integers.guards(Bounds(), plan.soc.fp16)), once=True)
    # Ranks come first: a barrier above rank 4 would be wrapped in Reshapes, and then be added again without end.
    rewrite(graph, Rules(legalize.RULES, _RULES))
    if plan.forms:
        from qnnconv.passes.errata.forms import apply_forms

        apply_forms(graph, plan.forms)
        rewrite(graph, Rules(legalize.RULES, _RULES))
