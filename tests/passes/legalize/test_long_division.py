"""int64 products that pass 32 bits on their way to a quotient or a remainder."""

import numpy as np
import pytest
from support import cpu_values, htp_values, make_model

from qnnconv import QnnconvError

LIMIT = 2**31 - 1
A, B = (np.r_[0, 1, -1, LIMIT, -LIMIT, np.random.default_rng(n).integers(-LIMIT, LIMIT, 27)] for n in (0, 1))


def check_exactly(nodes, inputs, outputs="y", **constants):
    model = make_model(nodes, inputs, outputs, **constants)
    got = htp_values(model, inputs)
    for name, want in cpu_values(model, inputs).items():
        np.testing.assert_array_equal(got[name], want, name)


@pytest.mark.parametrize(("factor", "modulus"), [(20011, 1000), (2654435761, 1000003), (48271, LIMIT), (-31, 4096)])
def test_remainders(factor, modulus):
    nodes = "high = Mul(a, c)  pair = Sub(high, b)  y = Mod(pair, m)"
    check_exactly(nodes, {"a": A, "b": B}, c=factor, m=modulus)


def test_other_spellings_of_a_remainder():
    nodes = """
        product = Mul(a, b)  crossed = Mod(product, m)
        scaled = Mul(a, c)  masked = BitwiseAnd(scaled, mask)
        rows = Reshape(a, pairs)  weighted = Mul(rows, weights)  total = ReduceSum(weighted, last)  hash = Mod(total, m)
    """
    constants = {"m": 10007, "c": 1000003, "mask": 1023, "pairs": [-1, 2], "weights": [31, 961], "last": [-1]}
    check_exactly(nodes, {"a": A, "b": B}, "crossed masked hash", **constants)


@pytest.mark.parametrize(("factor", "divisor"), [(1000, 16000), (44100, 48000), (1000000, 90000001)])
def test_quotients_and_remainders_towards_zero(factor, divisor):
    nodes = "scaled = Mul(a, c)  y = Div(scaled, d)  back = Mul(b, c)  rest = Mod<fmod=1>(back, d)"
    check_exactly(nodes, {"a": A, "b": B // 1000}, "y rest", c=factor, d=divisor)


def test_products_that_may_pass_64_bits_need_a_range():
    inputs = {"a": A % 1000}
    model = make_model("once = Mul(a, c)  twice = Mul(once, c)  y = Mod(twice, m)", inputs, c=1000003, m=97)
    with pytest.raises(QnnconvError, match="32 bits"):
        htp_values(model, inputs)
    got = htp_values(model, inputs, input_ranges={"a": (0, 1000)})
    np.testing.assert_array_equal(got["y"], inputs["a"] * 1000003**2 % 97)
