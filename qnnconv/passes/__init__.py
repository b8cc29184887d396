"""Rewrites that keep a graph's values and make it faster or more accurate on the HTP."""

from qnnconv.graph import Graph
from qnnconv.graph.rewrite import Rules, rewrite
from qnnconv.passes import movement
from qnnconv.passes.canonical import activations, algebra, exponentials, extremes, masks, norms, snaps
from qnnconv.passes.speed import affine, attention, convolutions, fusion, group_norms, layout, linear, rounding, tables
from qnnconv.passes.speed.choices import Choices
from qnnconv.passes.speed.tokens import fold_tokens


def simplify(graph: Graph) -> None:
    """Bring every exporter's spelling to one form."""
    recognisers = Rules(norms.rules, activations.rules)
    rules = Rules(movement.merges, movement.rules, algebra.rules, snaps.rules, exponentials.rules, recognisers)
    rewrite(graph, rules)
    if snaps.recognise_across_snaps(graph, recognisers):
        rewrite(graph, rules)
    masks.tame_masks(graph)
    rewrite(graph, Rules(movement.merges, algebra.rules, norms.roots, extremes.rules))


def optimise(graph: Graph, choices: Choices = Choices(), integer: bool = False) -> None:  # noqa: B008
    """Choose the forms and layouts that the HTP runs fastest."""
    tidy = Rules(movement.merges, movement.rules, algebra.rules, affine.rules, snaps.rules)
    channels_last = Rules(movement.merges, layout.rules)
    rewrite(graph, Rules(tidy, linear.rules, group_norms.rules))
    rewrite(graph, channels_last, once=True)
    rewrite(graph, Rules(tidy, linear.splits))
    if choices.split_heads:
        rewrite(graph, attention.rules, once=True)
        rewrite(graph, channels_last, once=True)
    rewrite(graph, fusion.corrections, once=True)
    rewrite(graph, Rules(tidy, convolutions.rules))
    fold_tokens(graph, choices, integer)
    tables.split_wide_products(graph, choices)
    rewrite(graph, Rules(tidy, tables.rules))
    rewrite(graph, Rules(movement.merges, movement.finishing))
    rewrite(graph, rounding.rules, once=True)
