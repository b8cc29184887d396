import numpy as np
import pytest

from qnnconv.errors import Origin
from qnnconv.graph import Graph
from qnnconv.graph.debugging import listing, verify_graph
from qnnconv.graph.types import FLOAT32


@pytest.fixture
def graph():
    graph = Graph()
    x = graph.add_input("x", (1, 2), FLOAT32)
    with graph.at(Origin("/layer", "Custom")):
        graph.named["inner"] = x * 0.5
        graph.add_output("y", (graph.named["inner"] + np.array([1, 2])).transpose((1, 0)), FLOAT32)
    return graph


def test_listing(graph):
    assert list(listing(graph)) == [
        "'x' = Input(): float32[1, 2]  # 'x' ('input')",
        "%2 = Mul('x', 0.5): float32[1, 2]  # '/layer' ('Custom')",
        "%4 = Add(%2, const[1, 2]): float32[1, 2]  # '/layer' ('Custom')",
        "%5 = Transpose(%4, perm=(1, 0)): float32[2, 1]  # '/layer' ('Custom')",
        "'y' = CastOut(%5, dtype=float32): float32[2, 1]  # '/layer' ('Custom')",
    ]


def test_listing_escapes_names(graph, hostile_name):
    graph.inputs[0].name = hostile_name
    graph.inputs[0].origin = Origin(hostile_name, hostile_name)
    assert all(line.isascii() and line.isprintable() for line in listing(graph))


@pytest.mark.parametrize(
    ("damage", "problem"),
    [
        (lambda graph, inner: setattr(graph, "origin", inner.origin), "still in scope"),
        (lambda graph, inner: graph.add_output("x", inner, FLOAT32), "two ports are named 'x'"),
        (lambda graph, inner: setattr(inner, "detached", True), "no longer part of this graph"),
        (lambda graph, inner: setattr(inner, "graph", Graph()), "no longer part of this graph"),
        (lambda graph, inner: setattr(inner, "name", "z"), "whether it is a port"),
        (lambda graph, inner: graph.inputs.clear(), "whether it is a port"),
        (lambda graph, inner: inner.readers.clear(), "links between"),
        (lambda graph, inner: inner.readers.setdefault(graph.outputs[0]), "links between"),
        (lambda graph, inner: inner.apply("Exp"), "no output depends on"),
        (lambda graph, inner: setattr(inner, "origin", None), "has no origin"),
        (lambda graph, inner: setattr(inner, "shape", (1, 1)), "does not have the shape"),
    ],
)
def test_verifier_rejects(graph, damage, problem):
    verify_graph(graph, "building")
    damage(graph, graph.named["inner"])
    with pytest.raises(AssertionError, match=f"after damage, .*{problem}"):
        verify_graph(graph, "damage")
