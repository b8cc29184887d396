"""Scores of outputs that are spoilt by hand."""

import numpy as np
import pytest
from support import as_arrays, final_graph, make_model, normal

from qnnconv.graph.interpret import output_values
from qnnconv.passes.canonicalize import canonicalize
from qnnconv.samples.scoring import Scorer
from qnnconv.samples.snr import snr_db

IMAGE = {"x": normal(1, 8, 16, 16)}


def scored(nodes, spoil, inputs=IMAGE, learn=False, **constants):
    """The score, and the plain SNR, once `spoil` has changed the right output in place."""
    graph = final_graph(make_model(nodes, inputs, **constants), canonicalize)
    (want,) = output_values(graph, as_arrays(inputs))
    spoil(got := want.copy())
    scorer = Scorer(graph)
    if learn:
        scorer.learn_sizes(as_arrays(inputs))
    return scorer.scores([[want]], [[got]])[0], snr_db(want, got)


def zero(index):
    return lambda y: y.__setitem__(index, 0)


def noise(size):
    return lambda y: y.__iadd__(normal(*y.shape, scale=size))


def test_boxes_do_not_hide_scores():
    nodes = """a = Conv(x, w)  b = Mul(a, size)  c = Conv(x, v)  s = Sigmoid(c)
        j = Concat<axis=1>(b, s)  r = Reshape(j, flat)  y = Transpose<perm=[0,2,1]>(r)"""
    weights = {"w": normal(4, 8, 1, 1), "v": normal(3, 8, 1, 1), "size": 640.0, "flat": [1, 7, 256]}
    score, plain = scored(nodes, zero(np.s_[..., 4:]), **weights)
    assert plain > 60 and score.snr_db < 1


def test_a_channel_with_small_weights_counts_as_much_as_the_others():
    w = normal(5, 8, 1, 1) * np.float32([500, 500, 500, 500, 1]).reshape(5, 1, 1, 1)
    score, plain = scored("y = Conv(x, w)", zero(np.s_[:, 4]), w=w)
    assert plain > 55 and score.snr_db < 6


def test_one_bad_mask_shows_among_many():
    inputs = {"queries": normal(1, 100, 16), "pixels": normal(1, 16, 400)}
    score, plain = scored("y = MatMul(queries, pixels)", lambda y: y[0, 3].__imul__(0.75), inputs)
    assert plain > 30 and score.snr_db < 25


def test_a_channel_that_relu_leaves_idle_is_not_held_to_its_own_size():
    bias = np.float32([-8, 0, 0, 0])
    score, plain = scored("a = Conv(x, w, b)  y = Relu(a)", noise(2e-3), w=normal(4, 8, 1, 1), b=bias)
    assert score.snr_db > plain - 15


def test_negligible_probabilities_may_be_zero_but_likely_ones_may_not():
    nodes, w = "a = Conv(x, w, b)  y = Sigmoid(a)", normal(2, 8, 1, 1, scale=0.1)
    assert scored(nodes, zero(...), w=w, b=np.float32([-13, -13]))[0].snr_db > 60
    assert scored(nodes, zero(...), w=w, b=np.float32([-3, -3]))[0].snr_db < 3


def test_a_softmax_over_many_classes_is_not_negligible():
    assert scored("y = Softmax(x)", zero(...), {"x": normal(1, 50000)})[0].snr_db < 1


def test_a_few_wrong_values_show_as_a_spike():
    score, _ = scored("y = Relu(x)", lambda y: y.__setitem__((0, 0, 0, 0), 4), {"x": normal(1, 8, 128, 128)})
    assert score.snr_db > 30 > score.spike_db


def test_a_logit_that_is_near_zero_by_chance_is_held_against_its_layer():
    inputs = {"x": normal(1, 64)}
    w = normal(64, 1, scale=0.1)
    constants = {"w": w, "b": 1e-3 - (inputs["x"] @ w)[0]}
    assert scored("y = Gemm(x, w, b)", noise(1e-3), inputs, **constants)[0].snr_db < 30
    assert scored("y = Gemm(x, w, b)", noise(1e-3), inputs, learn=True, **constants)[0].snr_db > 45


@pytest.mark.parametrize(("nodes", "passes"), [("y = ArgMax<axis=0>(x)", False), ("y = Cast<to=6>(x)", True)])
def test_one_whole_number_off_fails_an_index_but_not_a_rounded_float(nodes, passes):
    score, _ = scored(nodes, lambda y: y.__setitem__((0, 0), y[0, 0] + 1), {"x": normal(4, 10000, scale=50)})
    assert (score.snr_db >= 30) == passes
