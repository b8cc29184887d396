"""Lowering: from a graph with the model's own types and ranks to one that the HTP takes."""

from qnnconv.graph import Graph
from qnnconv.graph.ranges import Bounds
from qnnconv.graph.rewrite import Rules, rewrite
from qnnconv.passes.canonicalize import extremes, movement
from qnnconv.passes.legalize import (
    bools,
    casts,
    convolutions,
    decompose,
    integer_movement,
    integers,
    narrow,
    norms,
    products,
    quantized,
    quirks,
    ranks,
    searches,
    slices,
    unsigned,
    wide,
)
from qnnconv.passes.legalize.io import prepare_edges
from qnnconv.passes.legalize.io_format import change_edges
from qnnconv.passes.plan import Plan
from qnnconv.samples.samples import Samples

_FORMS = Rules(
    decompose.rules,
    searches.rules,
    slices.rules,
    products.rules,
    convolutions.rules,
    norms.rules,
    quantized.rules,
    casts.rules,
    bools.rules,
    integers.rules,
    integer_movement.rules,
)


def legalize(graph: Graph, plan: Plan, samples: Samples) -> None:
    soc, bounds = plan.soc, Bounds()
    change_edges(graph, plan)
    rewrite(graph, extremes.divisions, once=True)
    rewrite(graph, wide.rules(bounds), once=True)
    rewrite(graph, Rules(quirks.clips, narrow.rules(bounds), unsigned.rules), once=True)
    prepare_edges(graph)
    rewrite(graph, _FORMS)
    rewrite(graph, Rules(quirks.floats, quirks.integers(bounds, soc.fp16)), once=True)
    # Ranks come first: a barrier above rank 4 would be wrapped in Reshapes, and then be added again without end.
    rewrite(graph, Rules(ranks.rules, _FORMS, movement.merges))
