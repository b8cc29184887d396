"""Lowering: from a graph with the model's own types and ranks to one that the HTP takes."""

from qnnconv.chips import Soc
from qnnconv.graph import Graph
from qnnconv.graph.rewrite import Rules, rewrite
from qnnconv.lower import bools, casts, integers, ranks, written_out
from qnnconv.lower.storage import assign_storage
from qnnconv.passes import movement


def lower(graph: Graph, soc: Soc) -> None:
    rewrite(graph, Rules(written_out.rules, casts.rules, bools.rules, integers.rules, ranks.rules, movement.merges))
    assign_storage(graph, soc)
