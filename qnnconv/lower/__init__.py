"""Lowering: from a graph with the model's own types and ranks to one that the HTP takes."""

from qnnconv.chips import Soc
from qnnconv.graph import Graph
from qnnconv.graph.rewrite import Rules, rewrite
from qnnconv.lower import (
    bools,
    casts,
    convolutions,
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
    written_out,
)
from qnnconv.lower.bounds import Bounds
from qnnconv.lower.edges import prepare_edges, refuse_rank_5_integers
from qnnconv.lower.storage import assign_storage
from qnnconv.passes import movement
from qnnconv.passes.canonical import extremes

_FORMS = Rules(
    written_out.rules,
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


def lower(graph: Graph, soc: Soc) -> None:
    bounds = Bounds()
    rewrite(graph, extremes.divisions, once=True)
    rewrite(graph, wide.rules(bounds), once=True)
    rewrite(graph, Rules(quirks.clips, narrow.rules(bounds), unsigned.rules), once=True)
    prepare_edges(graph)
    rewrite(graph, _FORMS)
    rewrite(graph, Rules(quirks.floats, quirks.integers(bounds, soc.fp16)), once=True)
    # Ranks come first: a barrier above rank 4 would be wrapped in Reshapes, and then be added again without end.
    rewrite(graph, Rules(ranks.rules, _FORMS, movement.merges))
    quantized.assign_codes(graph, soc)
    assign_storage(graph)
    refuse_rank_5_integers(graph)
    quantized.refuse_float_arithmetic(graph, soc)
