"""Entries with no range, as in Qualcomm's --quantization_overrides."""

import json

import numpy as np
import pytest
from support import final_graph, make_model, normal

import qnnconv
from qnnconv.graph import Trait
from qnnconv.passes.quantize.aimet import read_encodings

DATA = normal(9, 1, 8, 6, 6)
CHANNELS = {
    name: np.abs(normal(8, seed=seed)) + 0.5 for seed, name in enumerate(["b2", "gain", "shift", "mean", "var"])
}
CNN = make_model(
    """c1 = Conv(x, w1)  r1 = Relu(c1)  c2 = Conv(r1, w2, b2)  n2 = BatchNormalization(c2, gain, shift, mean, var)
    r2 = Relu(n2)  y = Conv(r2, w3)""",
    {"x": DATA[0]},
    **{f"w{n}": normal(8, 8, 1, 1, scale=0.3, seed=n) for n in (1, 2, 3)},
    **CHANNELS,
)
MLP = make_model(
    """c1 = MatMul(x, w1)  r1 = Tanh(c1)  t = Transpose(w2)  c2 = MatMul(r1, t)  n2 = Add(c2, b2)
    r2 = Relu(n2)  y = MatMul(r2, w3)""",
    {"x": DATA[0]},
    **{f"w{n}": normal(6, 6, scale=0.4, seed=n) for n in (1, 2, 3)},
    b2=normal(6),
)
FLOAT = {"bitwidth": 32, "dtype": "float"}


def bits(count):
    return {"bitwidth": count, "dtype": "int"}


@pytest.fixture
def overrides(tmp_path):
    def write(**entries):
        stored = {"activation_encodings": {name: [entry] for name, entry in entries.items()}, "param_encodings": {}}
        (tmp_path / "overrides.json").write_text(json.dumps(stored))
        return tmp_path / "overrides.json"

    return write


def widths(model, **options):
    """The bits of each layer's result and weights, or None for floats."""
    layers = [y for y in final_graph(model, calibration=DATA, **options).order() if y.is_a(Trait.PRODUCT)]
    return [tuple(x.encoding and x.encoding.bits for x in (y, y.inputs[1])) for y in layers]


@pytest.mark.parametrize("model", [CNN, MLP], ids=["cnn", "mlp"])
@pytest.mark.parametrize("name", ["c2", "n2", "r2", "w2", "b2"])
def test_a_float_entry_keeps_its_layer_in_float_through_fusions(overrides, model, name):
    assert widths(model, precision="w8a8", encodings=overrides(**{name: FLOAT})) == [(8, 8), (None, None), (8, 8)]


@pytest.mark.parametrize(
    "stored",
    [
        {
            "version": "1.0.0",
            "activation_encodings": [{"name": "c2", "dtype": "FLOAT", "bw": 16}],
            "param_encodings": [],
        },
        {"version": "2.0.0", "encodings": [{"name": "c2", "output_dtype": "float16"}]},
    ],
)
def test_later_versions_have_float_entries_too(tmp_path, stored):
    (tmp_path / "a.json").write_text(json.dumps(stored))
    assert widths(CNN, precision="w8a16", encodings=tmp_path / "a.json") == [(16, 8), (None, None), (16, 8)]


def test_a_float_entry_holds_between_two_quantized_layers(overrides):
    model = make_model("a = Conv(x, w)  b = Mul(a, a)  y = Conv(b, w)", {"x": DATA[0]}, w=normal(8, 8, 1, 1))
    graph = final_graph(model, calibration=DATA, precision="w8a8", encodings=overrides(b=FLOAT))
    assert [y.encoding for y in graph.order() if y.op == "Mul"] == [None]


@pytest.mark.parametrize(
    ("entries", "options", "expected"),
    [
        ({"c2": bits(16)}, {"precision": "w8a8"}, [(8, 8), (16, 8), (8, 8)]),
        ({"r2": bits(8), "b2": bits(8)}, {"precision": "w8a16"}, [(16, 8), (8, 8), (16, 8)]),
        ({"w2": bits(4)}, {"precision": "w8a8"}, [(8, 8), (8, 4), (8, 8)]),
        ({"c2": {"bitwidth": 8}}, {}, [(None, None), (8, 8), (None, None)]),
        ({"c2": FLOAT}, {"precision": "w8a8", "soc": "QCS6490"}, [(8, 8), (16, 8), (8, 8)]),
    ],
)
def test_a_bit_width_alone_takes_its_range_from_calibration(tmp_path, overrides, entries, options, expected):
    assert widths(CNN, encodings=overrides(**entries), **options) == expected
    result = qnnconv.convert(CNN, tmp_path / "a.bin", calibration=DATA, encodings=overrides(**entries), **options)
    assert result.snr_db["y"] > (15 if "w2" in entries else 25)


def test_float_layers_have_fp16s_accuracy_on_the_emulator(tmp_path, overrides):
    files = [lambda: None, lambda: overrides(c1=FLOAT, c2=FLOAT, y=FLOAT)]
    common = {"precision": "w8a8", "calibration": DATA, "inputs": DATA[0]}
    plain, mixed = (qnnconv.convert(CNN, tmp_path / "a.bin", encodings=file(), **common).snr_db["y"] for file in files)
    assert plain < 50 < mixed  # 8 bits cannot reach that, and fp16 does


def test_a_bit_width_without_calibration_says_what_to_give(overrides):
    with pytest.raises(qnnconv.UsageError, match=r"'c2' a bit width.*--calibration"):
        final_graph(CNN, encodings=overrides(c2=bits(8)))


@pytest.mark.parametrize(
    ("entry", "scale", "zero_point"),
    [({"min": -1.0, "max": 1.55, "scale": 0.01, "offset": 100}, 0.01, 100), ({"min": 1.0, "max": 2.55}, 0.01, 0)],
)
def test_ranges_mean_what_they_do_to_qualcomms_tools(overrides, entry, scale, zero_point):
    (read,) = read_encodings(overrides(x={"bitwidth": 8, **entry}))
    assert (read.scale.item(), read.zero_point.item()) == (pytest.approx(scale), zero_point)
