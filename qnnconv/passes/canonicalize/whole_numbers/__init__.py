"""Keeping whole numbers exact where a model passes them through float32, which on the HTP is fp16."""

from collections.abc import Mapping

from qnnconv.graph import Graph
from qnnconv.graph.exact_formulas import ExactFormulas
from qnnconv.graph.ranges import Bounds, Interval
from qnnconv.graph.rewrite import Rules, rewrite
from qnnconv.passes.canonicalize.whole_numbers import angles, inputs, rounding, tables, whole
from qnnconv.samples.samples import Samples


def keep_whole_numbers(graph: Graph, samples: Samples) -> None:
    """Comes before other rewrites, which turn a division into a product and fold scales into weights."""

    def ranges_of_floats() -> Mapping[str, Interval]:
        samples.example(graph)  # inputs are made up from what the graph does with them, which fixed point hides
        return samples.ranges(graph)

    integers, with_rounded = whole.Integers(), whole.Integers(takes_rounded=True)
    formulas = ExactFormulas(ranges_of_floats, integers)
    rewrite(graph, inputs.rules, once=True)
    rules = Rules(
        whole.rules(integers, with_rounded, lambda: samples.ranges(graph)),
        tables.rules(integers, formulas, Bounds()),
        rounding.rules(with_rounded, formulas),
        angles.rules(formulas, angles.is_surely_wanted),
    )
    rewrite(graph, rules, once=True)
