import numpy as np
import pytest
from support import cpu_values, final_graph, htp_values, make_model, normal, op_counts

import qnnconv
from qnnconv.passes.plan import Plan
from qnnconv.passes.storage.lost_constants import refuse_lost_constants
from qnnconv.samples.samples import Samples
from qnnconv.samples.snr import snr_db

X = {"x": normal(6, 16, scale=4)}
CONSTANTS = {"one": 1.0, "tiny": 1e-9, "last": [-1], "axis": -1, "picks": [3, 0, 7], "low": -10.0}


def model_of(nodes, inputs=X, **constants):
    return make_model(nodes.replace(";", "\n"), inputs, **CONSTANTS | constants)


def db_on_htp(model, feeds):
    return snr_db(cpu_values(model, feeds)["y"], htp_values(model, feeds, verify=False)["y"])


PROBABILITIES = {
    "softmax": "p = Softmax<axis=0>(x)",
    "picked": "s = Softmax(x); p = Gather<axis=1>(s, picks)",
    "floored": "s = Softmax(x); p = Clip(s, tiny, one)",
    "padded": "s = Softmax(x); p = Add(s, tiny)",
    "averaged": "s = Softmax(x); p = ReduceMean(s, last)",
    "sigmoid": "p = Sigmoid(x)",
    "opposite": "s = Sigmoid(x); p = Sub(one, s)",
    "written out": "n = Neg(x); e = Exp(n); d = Add(e, one); p = Reciprocal(d)",
    "joint": "s = Softmax(x); t = Softmax<axis=0>(x); p = Mul(s, t)",
    "running": "d = Add(x, x); e = Exp(d); p = CumSum<reverse=1>(e, axis)",
}


@pytest.mark.parametrize("name", PROBABILITIES)
def test_logarithm_of_a_small_probability(name):
    assert db_on_htp(model_of(PROBABILITIES[name] + "; y = Log(p)"), X) > 50


def test_scores_of_rare_events_keep_their_digits():
    model = model_of("s = Gemm(x, w, b); y = Sigmoid(s)", w=normal(16, 4, scale=0.03), b=np.full(4, -7, "f4"))
    assert db_on_htp(model, X) > 45


def test_faint_weights_of_an_average_keep_their_digits():
    feeds = {"x": normal(3, 16) - 10, "v": normal(16, 4)}
    nodes = "s = Sigmoid(x); top = MatMul(s, v); t = ReduceSum(s, last); d = Add(t, tiny); y = Div(top, d)"
    assert db_on_htp(model_of(nodes, feeds), feeds) > 45


def test_a_gate_keeps_the_quick_sigmoid():
    graph = final_graph(
        model_of("s = Gemm(x, w, b); g = Sigmoid(s); y = Mul(g, x)", w=normal(16, 16), b=normal(16) - 5)
    )
    assert op_counts(graph)["Sigmoid"] == 1


@pytest.mark.parametrize(
    "nodes", ["s = MatMul(x, w); y = Mul(s, factor)", "s = MatMul(x, w); r = Relu(s); y = Mul(r, factor)"]
)
@pytest.mark.parametrize(("inputs", "weights", "factor"), [(1e-3, 60, 1e3), (1e3, 1e-4, 1e-3)])
def test_factor_is_not_folded_into_weights_that_it_would_take_out_of_fp16(nodes, inputs, weights, factor):
    feeds = {"x": normal(6, 16, scale=inputs)}
    model = model_of(nodes, feeds, w=normal(16, 16, scale=weights), factor=factor)
    assert snr_db(cpu_values(model, feeds)["y"], htp_values(model, feeds, inputs=feeds, verify=False)["y"]) > 50


def guard_with_weights_times(factor, nodes):
    """Spoils the weights of a final graph, as an unsound rewrite would."""
    graph = final_graph(model_of(nodes, w=normal(16, 16)))
    weights = next(x for x in graph.order() if x.is_constant and x.size == 256)
    weights.content = weights.value * np.float32(factor)
    refuse_lost_constants(graph, Plan(), Samples(graph))


@pytest.mark.parametrize(("factor", "fate"), [(1e6, "overflows fp16"), (1e-9, "too small for fp16")])
def test_lost_constant_is_refused(factor, fate):
    with pytest.raises(qnnconv.UnsupportedModel, match=fate):
        guard_with_weights_times(factor, "y = MatMul(x, w)")


def test_lost_constant_is_refused_only_where_it_shows():
    guard_with_weights_times(1e-9, "s = MatMul(x, w); y = Add(s, x)")
    with pytest.raises(qnnconv.UnsupportedModel):
        guard_with_weights_times(1e6, "s = MatMul(x, w); y = Add(s, x)")
