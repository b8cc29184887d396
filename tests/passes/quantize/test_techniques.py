"""Each technique, on a model that is built to need it."""

import numpy as np
import pytest
from support import cpu_values, make_model, normal
from support.simulated import samples, simulate, simulated_snr, small_transformer

from qnnconv.passes.quantize import calibrating, placement


@pytest.mark.parametrize("method", ["percentile", "mse", "auto"])
def test_a_rare_outlier_does_not_take_up_the_codes(method):
    data = samples(1, 8, 64, 64, count=17)
    data[1]["x"][0, 0, 0, 0] = 100
    model = make_model("a = Conv(x, w) y = Tanh(a)", data[0], w=normal(8, 8, 1, 1, scale=0.2))

    def snr(chosen):
        return simulated_snr(model, data[-1], precision="w8a8", calibration=data, calibration_method=chosen)

    assert snr(method) > snr("minmax") + 3


def test_min_max_keeps_outliers_that_matter():
    data = samples(1, 8, 64, 64)
    for sample in data:
        sample["x"][0, 0, 0, 0] = 300
    model = make_model("y = Conv(x, w)", data[0], w=normal(8, 8, 1, 1))

    def snr(method):
        return simulated_snr(model, data[-1], precision="w8a8", calibration=data, calibration_method=method)

    assert snr("auto") >= snr("minmax") > snr("percentile") + 3


def test_bias_correction_removes_the_mean_error(monkeypatch):
    data = [{"x": sample["x"] + 20} for sample in samples(1, 64, 4, 4)]
    w = normal(16, 64, 1, 1)
    model = make_model("y = Conv(x, w)", data[0], w=w - w.mean(1, keepdims=True))
    corrected = simulated_snr(model, data[-1], precision="w8a16", calibration=data)
    monkeypatch.setattr(placement, "corrected_bias", lambda conv, *_: conv.inputs[2])
    assert corrected > simulated_snr(model, data[-1], precision="w8a16", calibration=data) + 10


@pytest.mark.parametrize(
    "nodes", ["a = Conv(x, w) r = Relu(a) y = Conv(r, v)", "a = Conv(x, w) y = Conv<group=16>(a, d)"]
)
def test_balancing_rescues_quiet_channels(monkeypatch, nodes):
    data, gains = samples(1, 16, 8, 8), np.where(np.arange(16) == 3, 100, 1).astype(np.float32)
    w, v, d = normal(16, 16, 1, 1, seed=1), normal(16, 16, 1, 1, seed=2), normal(16, 1, 3, 3)
    by_output = gains.reshape(-1, 1, 1, 1)
    model = make_model(nodes, data[0], w=w * by_output, v=v / gains.reshape(1, -1, 1, 1), d=d / by_output)
    balanced = simulated_snr(model, data[-1], precision="w8a8", calibration=data)
    monkeypatch.setattr(calibrating, "balance", lambda *_: False)
    assert balanced > simulated_snr(model, data[-1], precision="w8a8", calibration=data) + 10


def test_masks_do_not_take_up_the_scores_codes(monkeypatch):
    model, data = small_transformer()
    tamed = simulated_snr(model, data[-1], precision="w8a16", calibration=data)
    monkeypatch.setattr(placement, "softmax_ranges", lambda *_: {})
    assert tamed > simulated_snr(model, data[-1], precision="w8a16", calibration=data) + 3


def test_arithmetic_on_positions_stays_exact():
    nodes = """
        p = Cast<to=1>(positions) angles = Mul(p, rates) waves = Sin(angles)
        half = Mul(p, one_half) whole = Floor(half) index = Cast<to=7>(half) row = Gather(table, index)
        a = MatMul(x, w) y = Mul(a, waves) z = Mul(a, p)
    """
    positions = np.arange(3, 890, 56).reshape(16, 1)
    data = [sample | {"positions": positions} for sample in samples(16, 8)]
    numbers = {"rates": 0.5 ** np.arange(8, dtype="f"), "one_half": 0.5, "table": np.arange(512), "w": normal(8, 8)}
    model = make_model(nodes, data[0], "y z whole row", **numbers)
    got, want = simulate(model, data[0], precision="w8a8", calibration=data), cpu_values(model, data[0])
    for name in ("whole", "row"):
        np.testing.assert_array_equal(got[name], want[name])
    assert simulated_snr(model, data[0], precision="w8a8", calibration=data) > 30


def test_a_result_whose_few_calibration_values_had_one_sign_can_take_the_other():
    w, data = normal(32, 1), samples(1, 32)
    below = [{"x": sample["x"] * -np.sign(sample["x"] @ w)} for sample in data]
    model, above = make_model("y = MatMul(x, w)", data[0], w=w), {"x": -below[0]["x"]}
    assert simulated_snr(model, above, precision="w8a16", calibration=below) > 20


def test_a_layer_of_one_channel_has_nothing_to_balance():
    data = samples(1, 4, 8, 8)
    model = make_model("a = Conv(x, w) r = Relu(a) y = Conv(r, v)", data[0], w=normal(1, 4, 1, 1), v=normal(1, 1, 3, 3))
    assert simulated_snr(model, data[0], precision="w8a16", calibration=data) > 30
