"""Small files that ask for endless work. The budget shows how little was done before the refusal."""

import onnx
import pytest
from support import make_model, normal

import qnnconv
from qnnconv.frontend import limits

X = {"x": normal(2)}


@pytest.fixture
def budgets(monkeypatch):
    made, construct = [], limits.Budget.__init__
    monkeypatch.setattr(limits.Budget, "__init__", lambda self, *args: (made.append(self), construct(self, *args))[1])
    return made


def with_functions(model, *functions):
    header = '<domain: "local", opset_import: ["": 21, "local": 1]>'
    model.functions.extend(onnx.parser.parse_function(header + text) for text in functions)
    return model


def loop(output, state, trips, body):
    head = f"(int64 i_{output}, bool c_{output}, float[2] v_{output}) => (c_{output}, next_{output})"
    return f"{output} = Loop<body = b {head} {{ {body} }}>({trips}, yes, {state})"


def doubling_functions():
    levels = [f"F{n} (a) => (c) {{ b = local.F{n + 1}(a)  c = local.F{n + 1}(b) }}" for n in range(40)]
    return with_functions(make_model("y = local.F0(x)", X), *levels, "F40 (a) => (b) { b = Neg(a) }")


BOMBS = {
    "functions that double": (doubling_functions(), "200,000 nodes"),
    "a function that calls itself": (
        with_functions(make_model("y = local.F(x)", X), "F (a) => (c) { b = local.F(a)  c = local.F(b) }"),
        "recursive",
    ),
    "a long loop": (make_model(loop("y", "x", "n", "next_y = Neg(v_y)"), X, n=2**62, yes=True), "10,000"),
    "nested loops": (
        make_model(loop("y", "x", "n", loop("next_y", "v_y", "n", "next_next_y = Neg(v_next_y)")), X, n=400, yes=True),
        "200,000 nodes",
    ),
    "a long recurrence": (
        make_model(
            "long = Expand(x, n)  y = RNN(long, w, r)", X, n=[10**7, 1, 2], w=normal(1, 2, 2), r=normal(1, 2, 2)
        ),
        "200,000 nodes",
    ),
    "a long sequence": (
        make_model("long = Expand(x, n)  s = SplitToSequence(long)  y = SequenceLength(s)", X, n=[10**8, 2]),
        "10,000",
    ),
    "a large tensor": (make_model("y = Expand(x, n)", X, n=[2**31, 2]), "too large"),
    "a large folded constant": (
        make_model("c = ConstantOfShape(n)  s = ReduceSum(c)  y = Add(x, s)", X, n=[2**30]),
        "computed constant",
    ),
    "a large range": (make_model("c = Range(a, n, b)  y = ReduceMax(c)", X, a=0, n=2**30, b=1), "computed constant"),
}


@pytest.mark.parametrize("bomb", BOMBS)
def test_a_bomb_is_refused_before_the_work(budgets, bomb):
    model, limit = BOMBS[bomb]
    (obstacle,) = qnnconv.check(model)
    assert limit in obstacle.reason
    assert budgets[0].nodes < 1000


def test_a_loop_that_never_ends_is_stopped(monkeypatch):
    monkeypatch.setattr(limits, "MAX_STEPS", 50)
    nodes = "y = Loop<body = b (int64 i, bool c, float[2] v) => (go, v) { go = Less(minus, i) }>(, yes, x)"
    (obstacle,) = qnnconv.check(make_model(nodes, X, minus=-1, yes=True))
    assert "too many steps" in obstacle.reason
