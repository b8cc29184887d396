"""Keeping whole numbers exact where a model passes them through float32, which on the HTP is fp16."""

from qnnconv.graph import Graph
from qnnconv.graph.ranges import Bounds
from qnnconv.graph.rewrite import Rules, rewrite
from qnnconv.passes.canonicalize.whole_numbers import angles, inputs, tables, whole


def keep_whole_numbers(graph: Graph) -> None:
    """Comes before other rewrites, which turn a division into a product and fold scales into weights."""
    bounds, integers = Bounds(), whole.Integers()
    rewrite(graph, inputs.rules, once=True)
    rules = Rules(whole.rules(integers, bounds), tables.rules(integers, bounds), angles.rules(integers, bounds))
    rewrite(graph, rules, once=True)
