"""The bar that the other tests use: honest fp16 meets it, and wrong small values do not."""

import numpy as np
import pytest

from support import assert_close, assert_like_cpu, cpu_values, make_model, normal

WIDE = np.geomspace(1e-4, 1e3, 400, dtype=np.float32)
ROWS = normal(4, 256) * np.float32([[100], [1], [0.01], [0.001]])
WEIGHTS = normal(256, 512, scale=0.1)


def in_fp16(x):
    return x.astype(np.float16).astype(np.float32)


@pytest.mark.parametrize("factor", [0, -1, 1.1, np.nan])
def test_one_wrong_small_value_of_an_elementwise_op_fails(factor):
    model = make_model("y = Mul(x, gain)", {"x": WIDE}, gain=0.7)
    y = in_fp16(in_fp16(WIDE) * in_fp16(np.float32(0.7)))
    assert_like_cpu({"y": y}, model, {"x": WIDE})
    y[0] *= factor
    with pytest.raises(AssertionError, match=r"1 of 400 values are wrong. The worst, at \[0\]"):
        assert_like_cpu({"y": y}, model, {"x": WIDE})


def test_sums_that_cancel_pass_and_a_wrong_quiet_row_fails():
    model = make_model("y = MatMul(x, w)", {"x": ROWS}, w=WEIGHTS)
    y, exact = in_fp16(in_fp16(ROWS) @ in_fp16(WEIGHTS)), cpu_values(model, {"x": ROWS})
    assert not np.allclose(y, exact["y"], rtol=2e-2, atol=1e-6)  # so a share of each value would be no fair bar
    assert_like_cpu({"y": y}, model, {"x": ROWS})
    assert_close({"y": y}, exact)
    y[-1] *= 1.1
    with pytest.raises(AssertionError, match=r"at \[3, "):
        assert_like_cpu({"y": y}, model, {"x": ROWS})
    with pytest.raises(AssertionError, match=r"at \[3, "):
        assert_close({"y": y}, exact)


def test_a_wrong_quiet_channel_fails():
    inputs, weights = {"x": normal(4, 256)}, WEIGHTS.copy()
    weights[:, 7] *= 1e-3
    y = in_fp16(inputs["x"] @ weights)
    y[:, 7] = 0
    with pytest.raises(AssertionError, match=r", 7\]"):
        assert_like_cpu({"y": y}, make_model("y = MatMul(x, w)", inputs, w=weights), inputs)


def test_a_step_in_the_function_excuses_no_wrong_value():
    inputs = {"x": np.float32([1, 2, 3])}
    with pytest.raises(AssertionError, match="3 of 3"):
        assert_like_cpu({"y": inputs["x"] - 1}, make_model("y = Floor(x)", inputs), inputs)


def test_a_floor_gives_no_more_than_a_share_of_the_largest_value():
    with pytest.raises(AssertionError, match="1 of 2"):
        assert_close({"y": np.float32([0.01, 5e-4])}, {"y": np.float32([0.01, 0])}, floor=1e-3)


@pytest.mark.parametrize("wrong", [[-65504, 2], [65504, 1], [-1000, 1]])
def test_an_infinity_is_matched_by_the_end_of_the_range_and_excuses_nothing(wrong):
    expected = {"y": np.float32([-np.inf, 1])}
    assert_close({"y": np.float32([-65504, 1])}, expected)
    with pytest.raises(AssertionError, match="1 of 2"):
        assert_close({"y": np.float32(wrong)}, expected)


def test_integers_are_exact():
    with pytest.raises(AssertionError):
        assert_close({"y": np.int32([100001])}, {"y": np.int32([100000])})
