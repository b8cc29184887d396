import pytest

from qnnconv.errors import Origin, Refusal, UnsupportedModel
from qnnconv.graph import Graph, Kind, Trait
from qnnconv.graph import rewrite as engine
from qnnconv.graph.debugging import verify_graph
from qnnconv.graph.graph import latest
from qnnconv.graph.rewrite import Rules, rewrite
from qnnconv.graph.types import FLOAT32

rules = Rules()


@rules("Neg")
def cancel_negations(y):
    return y.inputs[0].inputs[0] if y.inputs[0].op == "Neg" else None


@rules("Abs")
def abs_by_max(y):
    return y.inputs[0].apply("Max", -y.inputs[0])


def graph_of(build):
    graph = Graph()
    graph.add_output("y", build(graph.add_input("x", (2, 3), FLOAT32)), FLOAT32)
    return graph


def negate(x):
    return -x


def ops(graph):
    verify_graph(graph, "the test's rules")
    return [y.op for y in graph.order() if y.inputs and y.name is None]


def test_rules_apply_to_what_other_rules_made():
    graph = graph_of(lambda x: (-x).apply("Abs"))
    rewrite(graph, rules)
    assert ops(graph) == ["Neg", "Max"]
    assert graph.rewrites == {"abs_by_max": 1, "cancel_negations": 1}


def test_once_leaves_what_rules_made():
    graph = graph_of(lambda x: (-x).apply("Abs"))
    rewrite(graph, rules, once=True)
    assert ops(graph) == ["Neg", "Neg", "Max"]


def test_a_disabled_rule_is_skipped_also_in_a_copy():
    graph = graph_of(lambda x: negate(-x).apply("Abs"))
    graph.disabled_rules = frozenset({"abs_by_max"})
    copy, _ = graph.copy()
    rewrite(copy, rules)
    assert ops(copy) == ["Abs"]
    assert ops(graph) == ["Neg", "Neg", "Abs"]


def test_ops_that_become_equal_are_merged():
    graph = graph_of(lambda x: x.apply("Exp") + negate(-x).apply("Exp"))
    rewrite(graph, rules)
    assert ops(graph) == ["Exp", "Add"]


def test_ops_whose_inputs_become_constant_are_folded():
    graph, zeroing = graph_of(lambda x: (x - x).apply("Exp") + x), Rules()
    zeroing("Sub")(lambda y: y.graph.constant([[0] * 3] * 2, FLOAT32))
    rewrite(graph, zeroing)
    assert ops(graph) == ["Add"]
    assert graph.outputs[0].inputs[0].inputs[1].scalar == 1


@pytest.mark.parametrize(
    ("root", "expected"), [("Exp", ["Exp"]), (Kind.ELEMENTWISE, ["Exp", "Neg"]), (Trait.VIEW, ["Reshape"])]
)
def test_a_rule_starts_from_an_op_a_kind_or_a_trait(root, expected):
    seen, watching = [], Rules()
    watching(root)(lambda y: seen.append(y.op))
    rewrite(graph_of(lambda x: -x.apply("Exp").reshape((6,))), watching)
    assert seen == expected


def test_new_ops_take_the_origin_of_the_one_that_they_replace():
    graph, node = Graph(), Origin("/abs", "Abs")
    x = graph.add_input("x", (2,), FLOAT32)
    with graph.at(node):
        y = x.apply("Abs")
    graph.add_output("y", y, FLOAT32)
    rewrite(graph, rules)
    assert latest(y).op == "Max"
    assert latest(y).origin == latest(y).inputs[1].origin == node


def test_all_refusals_are_raised_together():
    refusing = Rules()

    @refusing("Exp", "Sin")
    def refuse(y):
        raise Refusal(f"no {y.op}", "Leave it out")

    with pytest.raises(UnsupportedModel) as error:
        rewrite(graph_of(lambda x: x.apply("Exp").apply("Sin")), refusing)
    assert [each.reason for each in error.value.obstacles] == ["no Exp", "no Sin"]


def test_rules_that_undo_each_other_are_stopped(monkeypatch):
    monkeypatch.setattr(engine, "SPARE_STEPS", 0)
    swapping = Rules()
    swapping("Sin", "Cos")(lambda y: y.inputs[0].apply("Cos" if y.op == "Sin" else "Sin"))
    with pytest.raises(UnsupportedModel, match="does not come to an end"):
        rewrite(graph_of(lambda x: x.apply("Sin")), swapping)


def test_an_inserted_op_serves_all_readers():
    graph = graph_of(lambda x: x.apply("Exp") + x)
    relu = graph.insert_after(graph.inputs[0], "Relu")
    assert ops(graph) == ["Relu", "Exp", "Add"]
    assert list(graph.inputs[0].readers) == [relu]
