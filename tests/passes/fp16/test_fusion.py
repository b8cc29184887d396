"""Activations that the HTP would compute coarsely beside a product."""

import pytest
from support import cpu_values, htp_values, make_model, normal

from qnnconv.samples.snr import snr_db

X = {"x": normal(1, 32, 32, 32)}
W = normal(32, 32, 1, 1, scale=32**-0.5)


@pytest.mark.parametrize("gate", ["Sigmoid", "Tanh"])
def test_a_gate_after_a_convolution_is_as_exact_as_alone(gate):
    model = make_model(f"c = Conv(x, w)\ny = {gate}(c)", X, w=W)
    assert snr_db(cpu_values(model, X)["y"], htp_values(model, X)["y"]) > 55  # fused, it is under 48
