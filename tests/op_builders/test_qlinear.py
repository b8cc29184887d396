"""ONNX Runtime's operator forms of quantized ops, written by hand. Its quantizer's are in passes/storage."""

import numpy as np
import pytest
from support import cpu_values, htp_values, make_model

RANDOM = np.random.default_rng(0)
INPUTS = {
    "a": RANDOM.integers(0, 256, (1, 4, 6, 8), np.uint8),
    "b": RANDOM.integers(0, 256, (1, 4, 6, 8), np.uint8),
    "flags": RANDOM.random((1, 4, 6, 8)) < 0.5,
}
CONSTANTS = {"s": 0.02, "z": np.uint8(120), "sy": 0.025, "zy": np.uint8(110), "unit": 1 / 256, "zero": np.uint8(0)}
FORMS = [
    "QLinearSigmoid(a, s, z, unit, zero)",
    "QLinearLeakyRelu<alpha=0.2>(a, s, z, sy, zy)",
    "QLinearAveragePool<kernel_shape=[2, 3], strides=[2, 1]>(a, s, z, sy, zy)",
    "QLinearAveragePool<kernel_shape=[2, 2], channels_last=1>(a, s, z, sy, zy)",
    "QLinearGlobalAveragePool<channels_last=1>(a, s, z, sy, zy)",
    "QLinearWhere(flags, a, s, z, b, sy, zy, sy, z)",
]


def assert_within_one_code(nodes, reference):
    got = htp_values(make_model(nodes, INPUTS, **CONSTANTS), INPUTS)["y"]
    want = cpu_values(make_model(reference, INPUTS, axes=[1, 3], **CONSTANTS), INPUTS)["y"]
    assert (got.shape, got.dtype) == (want.shape, want.dtype)
    assert abs(got.astype(int) - want).max() <= 1


@pytest.mark.parametrize("form", FORMS)
def test_codes_are_the_cpus(form):
    assert_within_one_code(f"y = com.microsoft.{form}", f"y = com.microsoft.{form}")


def test_a_mean_equals_its_qdq_form():
    """ONNX Runtime defines this op, but has no kernel for it."""
    assert_within_one_code(
        "y = com.microsoft.QLinearReduceMean<axes=[1, 3], keepdims=1>(a, s, z, sy, zy)",
        "x = DequantizeLinear(a, s, z)  mean = ReduceMean(x, axes)  y = QuantizeLinear(mean, sy, zy)",
    )
