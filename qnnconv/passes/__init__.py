"""Rewrites that keep a graph's values and make it faster or more accurate on the HTP."""

from qnnconv.graph import Graph
from qnnconv.graph.rewrite import Rules, rewrite
from qnnconv.passes import activations, algebra, movement, norms


def simplify(graph: Graph) -> None:
    """Bring every exporter's spelling to one form."""
    rewrite(graph, Rules(movement.merges, algebra.rules, norms.rules, activations.rules))


def optimise(graph: Graph) -> None:
    """Choose the forms and layouts that the HTP runs fastest."""
