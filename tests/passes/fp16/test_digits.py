import numpy as np
import pytest
from support import as_arrays, cpu_values, final_graph, htp_values, make_model, normal, op_counts

CITY, SPREAD = np.float32([48.857, 2.352, 101325, 0.4]), np.float32([0.02, 0.003, 700, 1.5])
TIMES = (2500 + np.cumsum(0.2 + abs(normal(24)))).astype(np.float32)
PRICES = (43000 + np.cumsum(normal(1, 4, 48, scale=8), 2)).astype(np.float32)
GAUSSIAN = np.exp(-((np.arange(7) - 3) ** 2) / 4.5)
BLUR = np.tile(np.outer(GAUSSIAN, GAUSSIAN) / GAUSSIAN.sum() ** 2, (3, 1, 1, 1)).astype(np.float32)
ENDS = {"one": [1], "end": [9999], "zero": [0], "back": [-1]}


def photo(channels, height, width, seed=0):
    image = np.linspace(0.2, 0.5, width) + np.zeros((1, channels, height, 1))
    image[..., height // 4 : height // 2, width // 4 : width // 2] += 0.45
    return (image + normal(*image.shape, scale=0.012, seed=seed)).astype(np.float32)


def features(rows):
    return CITY + SPREAD * normal(rows, 4)


def assert_right(model, inputs, /, **options):
    """No value is off by 1% of itself and of the peak."""
    got = htp_values(model, inputs, **options)
    for name, want in cpu_values(model, inputs).items():
        np.testing.assert_allclose(got[name], want, rtol=0.01, atol=0.01 * np.abs(want.astype(float)).max())


# The graph alone shows that these need more digits.
EVIDENT = {
    "scaler": ("c = Sub(x, mean) y = Div(c, spread)", {"x": features(1)}, {"mean": CITY, "spread": SPREAD}),
    "min_max_scaler": (
        "s = Mul(x, scale) y = Add(s, least)",
        {"x": features(6)},
        {"scale": 1 / SPREAD, "least": -CITY / SPREAD},
    ),
    "ssim_structure": (
        """ma = Conv<group=3, pads=[3,3,3,3]>(a, w) mb = Conv<group=3, pads=[3,3,3,3]>(b, w)
        ab = Mul(a, b) mab = Conv<group=3, pads=[3,3,3,3]>(ab, w) both = Mul(ma, mb) covariance = Sub(mab, both)
        aa = Mul(a, a) maa = Conv<group=3, pads=[3,3,3,3]>(aa, w) twice = Mul(ma, ma) variance = Sub(maa, twice)
        top = Add(covariance, c) bottom = Add(variance, c) y = Div(top, bottom)""",
        {"a": photo(3, 16, 16), "b": photo(3, 16, 16, seed=1)},
        {"w": BLUR, "c": 9e-4},
    ),
    "pooled_contrast_of_bytes": (
        """m = AveragePool<kernel_shape=[3,3], strides=[2,2]>(x) xx = Mul(x, x)
        mxx = AveragePool<kernel_shape=[3,3], strides=[2,2]>(xx) mm = Mul(m, m) v = Sub(mxx, mm)
        padded = Add(v, c) y = Div(v, padded)""",
        {"x": np.rint(photo(1, 17, 17) * 255)},
        {"c": 10.0},
    ),
    "moving_sum": (
        """s = CumSum(x, axis) p = Pad(s, pads) late = Slice(p, seven, end, one) early = Slice(p, zero, stop, one)
        y = Sub(late, early)""",
        {"x": 1 + normal(2, 900, scale=0.2)},
        ENDS | {"axis": 1, "pads": [0, 1, 0, 0], "seven": [7], "stop": [-7]},
    ),
    "integral_image": (
        """down = CumSum(x, two) s = CumSum(down, three)
        a = Slice(s, ff, ee, axes) b = Slice(s, fz, eb, axes) c = Slice(s, zf, be, axes) d = Slice(s, zz, bb, axes)
        ab = Sub(a, b) abc = Sub(ab, c) y = Add(abc, d)""",
        {"x": photo(1, 32, 64)},
        {"two": 2, "three": 3, "axes": [2, 3], "ff": [3, 3], "fz": [3, 0], "zf": [0, 3], "zz": [0, 0]}
        | {"ee": [99, 99], "eb": [99, -3], "be": [-3, 99], "bb": [-3, -3]},
    ),
    "tree": (
        "picked = MatMul(x, which) y = LessOrEqual(picked, thresholds)",
        {"x": np.float32([[48.851, 10003], [48.853, 10004], [48.862, 10003.7]])},
        {"which": np.float32([[1, 1, 0], [0, 0, 1]]), "thresholds": np.float32([48.852, 48.861, 10003.5])},
    ),
}

# For these it takes real inputs.
SAMPLED = {
    "gaps": ("late = Slice(t, one, end) early = Slice(t, zero, back) y = Sub(late, early)", {"t": TIMES}, ENDS),
    "gaps_by_a_filter": ("y = Conv(t, w)", {"t": TIMES[None, None]}, {"w": np.float32([[[-1, 1]]])}),
    "distance_of_two_places": (
        "d = Sub(a, b) dd = Mul(d, d) s = ReduceSum(dd, one) y = Sqrt(s)",
        {"a": features(5)[:, :2], "b": features(6)[1:, :2]},
        ENDS,
    ),
    "instance_norm": (
        "y = InstanceNormalization(x, gain, bias)",
        {"x": PRICES},
        {"gain": np.ones(4, np.float32), "bias": np.zeros(4, np.float32)},
    ),
    "less_the_mean": ("m = ReduceMean(x, back) y = Sub(x, m)", {"x": PRICES * 3}, ENDS),
    "returns": (
        "late = Slice(x, one, end, back) early = Slice(x, zero, back, back) r = Div(late, early) y = Sub(r, unit)",
        {"x": PRICES / 100},
        ENDS | {"unit": 1.0},
    ),
    "log_returns": (
        "l = Log(x) late = Slice(l, one, end, back) early = Slice(l, zero, back, back) y = Sub(late, early)",
        {"x": PRICES / 20 - 2000},
        ENDS,
    ),
    "regression": (
        "y = Gemm(x, w, b)",
        {"x": features(8)},
        {"w": (weights := normal(4, 3) / SPREAD[:, None] / [[2], [2], [1], [1]]).astype(np.float32)}
        | {"b": (-CITY @ weights).astype(np.float32)},
    ),
    "whole_seconds": (
        "t = Cast<to=1>(n) m = ReduceMean(t, back) y = Sub(t, m)",
        {"n": 3_000_000 + np.arange(0, 1600, 100)},
        ENDS,
    ),
    "imputer": (
        "missing = IsNaN(x) filled = Where(missing, median, x) y = Sqrt(filled)",
        {"x": np.float32([120, np.nan, 80000, 2.5e6])},
        {"median": 300.0},
    ),
}


@pytest.mark.parametrize("name", EVIDENT | SAMPLED)
def test_digits_that_would_cancel_are_kept(name):
    nodes, inputs, constants = (EVIDENT | SAMPLED)[name]
    options = {"inputs": as_arrays(inputs)} if name in SAMPLED else {}
    assert_right(make_model(nodes, inputs, **constants), inputs, **options)


def test_a_stated_range_is_read_with_more_digits():
    nodes, inputs, constants = SAMPLED["gaps"]
    assert_right(make_model(nodes, inputs, **constants), inputs, input_ranges={"t": (0, 3600)})


@pytest.mark.parametrize("others", [TIMES - 1500, -TIMES / 100 + 20, np.arange(24, dtype=np.float32) * 7 + 9000])
def test_inputs_unlike_the_samples_are_still_right(others):
    nodes, inputs, constants = SAMPLED["gaps"]
    model = make_model(nodes, inputs, **constants)
    got = htp_values(model, {"t": others}, inputs=inputs)["y"]
    np.testing.assert_allclose(got, np.diff(others), atol=0.01)


def test_an_ordinary_scaler_costs_nothing():
    model = make_model(
        "c = Sub(x, mean) y = Div(c, spread)", {"x": normal(8, 3)}, mean=[40.0, 2, 5], spread=[30.0, 1, 9]
    )
    assert op_counts(final_graph(model)) == {"Mul": 1, "Add": 1}
