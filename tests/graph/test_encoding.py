"""An encoding stays true of a constant through every op that is folded into it."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from qnnconv.graph import Graph
from qnnconv.graph import functions as fn
from qnnconv.graph.encoding import Encoding, requantize

SHAPE = (4, 6, 8)
STEPS = [
    lambda w: w.transpose(np.roll(range(w.rank), 1)),
    lambda w: w.reshape((2, -1, w.shape[-1])) if w.size // w.shape[-1] % 2 == 0 else w,
    lambda w: w.reshape((1, *w.shape[:-2], -1)),
    lambda w: fn.slice_axis(w, -1, w.shape[-1] // 2, None),
    lambda w: fn.slice_axis(w, 1, None, None, -2),
    lambda w: fn.pad_axis(w, -1, 1, 2),
    lambda w: fn.pad_axis(w, 1, 2, 0, 0.37),
    lambda w: fn.concat([w, w * 0.3], -1),
    lambda w: fn.concat([fn.full(w, w.shape, 0), w], 1),
    lambda w: w.apply("Gather", w.graph.constant([0, w.shape[1] - 1, 0]), axis=1),
    lambda w: fn.tile(w, [1] * (w.rank - 1) + [2]),
    lambda w: w * -1.7,
    lambda w: w * np.linspace(-1, 2, w.shape[-1]),
    lambda w: w + 0.123,
]


def weights(counts, signed=True, symmetric=True):
    rng = np.random.default_rng(counts)
    zero_point = np.zeros(()) if symmetric else rng.integers(0, 8, counts)
    encoding = Encoding(rng.uniform(0.1, 0.4, counts), zero_point, 4, signed)
    return requantize(Graph().constant(rng.normal(size=SHAPE), np.float32), encoding)


@settings(derandomize=True, max_examples=300, deadline=None, database=None)
@given(
    st.tuples(st.sampled_from([1, 4]), st.sampled_from([1, 2, 6]), st.sampled_from([1, 2, 8])),
    st.booleans(),
    st.booleans(),
    st.lists(st.sampled_from(STEPS), min_size=1, max_size=4),
)
def test_a_carried_encoding_holds_the_values(counts, signed, symmetric, steps):
    w = weights(counts, signed, symmetric)
    for step in steps:
        w = step(w)
        assert w.encoding is None or np.allclose(w.encoding.fake_quantize(w.value), w.value, atol=1e-5)


@pytest.mark.parametrize("step", [0, 1, 3, 4, 5, 7, 8, 9, 10, 11, 12])
def test_channel_scales_are_carried(step):
    w = STEPS[step](weights((1, 1, 8)))
    assert len(w.encoding.axes) == 1


@pytest.mark.parametrize(("low", "high"), [(-1, 3), (0.5, 2), (-7, -2), (-1e-6, 5), (0, 0)])
def test_covering_reaches_both_ends_and_zero(low, high):
    encoding = Encoding.covering(low, high, 8)
    assert encoding.limits[0] <= low + 1e-6 and encoding.limits[1] >= high - 1e-6
    assert encoding.holds(np.zeros(1))
    assert encoding == Encoding.covering(low, high, 8) != encoding.with_sign(True)
