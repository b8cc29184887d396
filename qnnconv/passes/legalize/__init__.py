"""The fifth stage: rewriting the ops, types and ranks that the HTP lacks into those that it has."""

from qnnconv.graph import Graph
from qnnconv.graph.ranges import Bounds
from qnnconv.graph.rewrite import Rules, rewrite
from qnnconv.passes.canonicalize import extremes, movement
from qnnconv.passes.legalize import decompose, integers, io, io_format, narrow, ranks, unsigned, wide
from qnnconv.passes.legalize.long_division import divide_long_products
from qnnconv.passes.plan import Plan
from qnnconv.samples.samples import Samples

# Later stages run these again on what they emit.
OP_RULES = Rules(decompose.rules, io.rules, integers.rules)
RULES = Rules(ranks.rules, OP_RULES, movement.merges)


def legalize(graph: Graph, plan: Plan, samples: Samples) -> None:
    bounds = Bounds()
    io_format.change_io(graph, plan)
    divide_long_products(graph, wide.may_wrap(graph, samples))
    rewrite(graph, Rules(extremes.divisions, wide.rules(bounds)), once=True)
    rewrite(graph, Rules(narrow.rules(bounds), unsigned.rules), once=True)
    io.keep_outputs_exact(graph)
    rewrite(graph, Rules(OP_RULES, ranks.rules, movement.merges))
