"""The first stage: one spelling for what exporters write in many, chosen so that fp16 can compute it.

Constant folding needs no pass: `Graph.emit` does it as each op is made.
"""

from qnnconv.graph import Graph
from qnnconv.graph.rewrite import Rules, rewrite
from qnnconv.passes.canonicalize import (
    activations,
    algebra,
    exponentials,
    extremes,
    masks,
    movement,
    norms,
    qdq,
    window_sums,
)
from qnnconv.passes.canonicalize.raw_features import compare_inputs_unrounded
from qnnconv.passes.canonicalize.whole_numbers import keep_whole_numbers
from qnnconv.passes.plan import Plan
from qnnconv.samples.samples import Samples


def canonicalize(graph: Graph, plan: Plan, samples: Samples) -> None:
    if plan.io_type == "model":
        compare_inputs_unrounded(graph)
    keep_whole_numbers(graph, samples)
    recognisers = Rules(norms.rules, activations.rules)
    rules = Rules(movement.merges, movement.rules, algebra.rules, qdq.rules, exponentials.rules, recognisers)
    rewrite(graph, rules)
    if qdq.recognise_across_qdq(graph, recognisers):
        rewrite(graph, rules)
    if plan.soc.fp16:  # Softplus and LogSoftmax have no integer form
        rewrite(graph, exponentials.logarithms, once=True)
    rewrite(graph, window_sums.rules)
    masks.tame_masks(graph)
    rewrite(graph, Rules(movement.merges, algebra.rules, norms.roots, extremes.rules))
