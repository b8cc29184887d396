"""Rewrites that keep a graph's values and make it faster or more accurate on the HTP."""

from qnnconv.graph import Graph
from qnnconv.graph.rewrite import Rules, rewrite
from qnnconv.passes import activations, affine, algebra, attention, extremes, layout, linear, masks, movement, norms
from qnnconv.passes.tokens import fold_tokens


def simplify(graph: Graph) -> None:
    """Bring every exporter's spelling to one form."""
    rewrite(graph, Rules(movement.merges, movement.rules, algebra.rules, norms.rules, activations.rules))
    masks.tame_masks(graph)
    rewrite(graph, Rules(movement.merges, algebra.rules, norms.roots, extremes.rules))


def optimise(graph: Graph) -> None:
    """Choose the forms and layouts that the HTP runs fastest."""
    tidy = Rules(movement.merges, movement.rules, algebra.rules, affine.rules)
    rewrite(graph, Rules(tidy, linear.rules))
    rewrite(graph, Rules(movement.merges, layout.rules), once=True)
    rewrite(graph, Rules(tidy, linear.splits))
    rewrite(graph, attention.rules, once=True)
    rewrite(graph, Rules(movement.merges, layout.rules), once=True)
    rewrite(graph, tidy)
    fold_tokens(graph)
    rewrite(graph, tidy)
    rewrite(graph, Rules(movement.merges, movement.finishing))
