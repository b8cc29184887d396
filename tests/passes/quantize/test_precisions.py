import numpy as np
import pytest
from support import htp_values, make_model, normal
from support.simulated import float_ops, samples, small_cnn, small_transformer

import qnnconv
from qnnconv.errors import QnnconvError, UnsupportedModel, UsageError

IMAGES = samples(1, 4, 8, 8)
MODELS = {"cnn": (small_cnn(), IMAGES), "transformer": small_transformer()}


@pytest.fixture
def convert(tmp_path):
    def call(model, data, precision, **options):
        options = {"soc": "SA8255", "cache": False, **options}
        return qnnconv.convert(model, tmp_path / "model.bin", precision=precision, calibration=data, **options)

    return call


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize(
    ("precision", "soc", "least", "most"),
    [
        ("w8a8", "SA8255", 17, 40),
        ("w8a16", "SA8255", 33, 55),
        ("w4a16", "SA8255", 12, 30),
        ("w8f16", "SA8255", 33, 55),
        ("w8a8", "QCS6490", 17, 40),
        ("w8a16", "QCS6490", 30, 55),
    ],
)
def test_accuracy_on_the_emulator(convert, name, precision, soc, least, most):
    assert least < convert(*MODELS[name], precision, soc=soc).snr_db["y"] < most


@pytest.mark.parametrize("precision", ["w8a8", "w8a16"])
def test_no_layer_is_left_in_floats(precision):
    for model, data in MODELS.values():
        assert float_ops(model, precision=precision, calibration=data) <= {"Cast"}  # of the mask


def test_a_chip_with_no_fp16_names_what_needs_it(convert):
    model = make_model("a = Mul(x, x) whole = Floor(a) y = Conv(whole, w)", IMAGES[0], w=normal(4, 4, 1, 1))
    with pytest.raises(UnsupportedModel, match="Floor"):
        convert(model, IMAGES, "w8a8", soc="QCS6490")


def test_depthwise_strides_that_are_slow_in_bytes(convert):
    data = samples(1, 32, 12, 32, count=2)
    model = make_model("y = Conv<group=32, strides=[3,2]>(x, w)", data[0], w=normal(32, 1, 3, 2))
    narrow, wide = (convert(model, data, precision) for precision in ("w8a8", "w8a16"))
    assert narrow.snr_db["y"] > 20
    assert narrow.estimate.cycles < 1.5 * wide.estimate.cycles


@pytest.mark.parametrize(("zero", "gain"), [(np.uint16(0), 20000), (np.uint8(0), 3), (np.uint8(0), 100)])
def test_requantizing_to_a_far_finer_scale(zero, gain):
    x = {"x": np.array([[0, 1, 0, 2]], np.uint16)}
    nodes = "a = DequantizeLinear(x, one) y = QuantizeLinear(a, fine, zero)"
    model = make_model(nodes, x, one=1.0, zero=zero, fine=1 / gain)
    assert htp_values(model, x)["y"].tolist() == [[0, gain, 0, 2 * gain]]


def fragile_model():
    """Most of the work is robust. At the end, a small signal rides on a large offset."""
    nodes = """
        a = Conv<pads=[1,1,1,1]>(x, w) r = Relu(a) b = Conv<pads=[1,1,1,1]>(r, v) s = Relu(b)
        c = Conv(s, u, large) t = Abs(c) y = Sub(t, offset)
    """
    data = samples(1, 64, 32, 32, count=4)
    weights = {name: normal(64, 64, 3, 3, scale=0.05, seed=at) for at, name in enumerate("wv")}
    last = {"u": normal(4, 64, 1, 1, scale=0.1), "large": np.full(4, 900, "f"), "offset": 900.0}
    return make_model(nodes, data[0], **weights, **last), data


def test_ruined_outputs_fail_and_leave_no_file(convert, tmp_path):
    with pytest.raises(QnnconvError, match="ruins the outputs"):
        convert(*fragile_model(), "w8a8")
    assert not (tmp_path / "model.bin").exists()


def test_auto_widens_only_what_needs_it(convert):
    mixed, wide = convert(*fragile_model(), "auto", min_snr=20), convert(*fragile_model(), "w8a16")
    assert mixed.snr_db["y"] >= 20
    assert mixed.estimate.cycles < wide.estimate.cycles


@pytest.mark.parametrize(("least", "chosen"), [(10, "w8a8"), (55, "fp16")])
def test_auto_may_choose_one_precision(convert, least, chosen):
    data = samples(1, 64, 32, 32, count=3)
    model = make_model("y = Conv(x, w)", data[0], w=normal(64, 64, 3, 3))
    assert f"--precision auto chose {chosen}" in convert(model, data, "auto", min_snr=least).notes


def test_auto_needs_a_budget_that_can_be_met(convert):
    with pytest.raises(UsageError, match="--min-snr"):
        convert(*MODELS["cnn"], "auto")
    with pytest.raises(QnnconvError, match="no precision reaches 70 dB on QCS6490"):
        convert(*MODELS["cnn"], "auto", min_snr=70, soc="QCS6490")


def test_what_is_quantized_already_keeps_its_scales(convert):
    nodes = (
        "a = Conv(x, w) q = QuantizeLinear(a, step, zero) coarse = DequantizeLinear(q, step, zero) y = Conv(coarse, w)"
    )
    model = make_model(nodes, IMAGES[0], "y coarse", w=normal(4, 4, 1, 1), step=0.25, zero=np.uint8(128))
    result = convert(model, IMAGES, "w8a16")
    steps = qnnconv.run(result.output, IMAGES[0])["coarse"] / 0.25
    np.testing.assert_allclose(steps, np.rint(steps), atol=1e-3)
    assert result.snr_db["y"] > 25
    assert not float_ops(model, precision="w8a16", calibration=IMAGES)


def test_with_other_options(convert):
    result = convert(*MODELS["cnn"], "w8a8", io_type="quantized", io_layout="nhwc", tune=True, tune_seconds=2)
    assert [(port.shape, port.dtype) for port in (*result.inputs, *result.outputs)] == [
        ((1, 8, 8, 4), np.uint8),
        ((1, 8, 8, 8), np.uint8),
    ]
    assert result.snr_db["y"] > 22


@pytest.mark.parametrize("precision", ["w8a8", "auto"])
def test_check_and_compare(precision):
    options = {"precision": precision, "calibration": IMAGES, "min_snr": 20, "soc": "QCS6490"}
    assert qnnconv.check(small_cnn(), **options) == []
    assert 22 < qnnconv.compare(small_cnn(), inputs=IMAGES[0], **options).rows[-1].snr_db < 55


def test_a_table_of_bytes_is_not_read_whole(convert):
    data = [{"ids": np.arange(start, 20000, 625).reshape(1, 32)} for start in range(2)]
    model = make_model("rows = Gather(table, ids) y = Tanh(rows)", data[0], table=normal(20000, 128))
    narrow, wide = (convert(model, data, precision) for precision in ("w8a8", "w8a16"))
    assert narrow.snr_db["y"] > 25
    assert narrow.estimate.cycles < 1.5 * wide.estimate.cycles
