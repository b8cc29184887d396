"""The attention finder, on graphs that are built by hand."""

import pytest

from qnnconv.graph import Graph
from qnnconv.graph import functions as fn
from qnnconv.graph.attention import MAX_STEPS, attention_at, attention_before
from qnnconv.graph.types import FLOAT32


@pytest.fixture
def x():
    return Graph().add_input("x", (2, 4, 4), FLOAT32)


def test_finds_both_products_and_the_steps_between(x):
    scores = fn.matmul(x, x)
    scaled = scores * 0.5
    masked = x + scaled  # the mask comes first, and is as large as the scores
    softmax = masked.apply("Softmax")
    result = fn.matmul(softmax, x)
    found = attention_at(softmax)
    assert found == (scores, [scaled, masked], softmax)
    assert found.weighted_sums == [result]
    assert attention_before(result) == found


def test_steps_may_follow_the_softmax(x):
    softmax = fn.matmul(x, x).apply("Softmax")
    found = attention_before(fn.matmul((softmax * 2).reshape((1, 2, 4, 4)), x))
    assert found.softmax is softmax
    assert found.weighted_sums == []


def test_takes_the_nearest_product(x):
    bias, scores = fn.matmul(x, -x) * 2, fn.matmul(x, x)
    assert attention_at((bias + scores).apply("Softmax")).scores is scores


def test_near_misses(x):
    scores = fn.matmul(x, x)
    assert attention_at(scores.apply("Sigmoid")) is None
    assert attention_at(x.apply("Softmax")) is None
    assert attention_at(scores.transpose((1, 0, 2)).apply("Softmax")) is None
    assert attention_at((x + fn.matmul(fn.slice_axis(x, 1, 0, 1), x)).apply("Softmax")) is None  # only a bias
    assert attention_before(fn.matmul(x, scores.apply("Softmax"))) is None


@pytest.mark.parametrize("steps", [MAX_STEPS, MAX_STEPS + 1])
def test_the_search_is_bounded(x, steps):
    scores = fn.matmul(x, x)
    for _ in range(steps):
        scores = scores + 1
    assert (attention_at(scores.apply("Softmax")) is not None) == (steps == MAX_STEPS)
