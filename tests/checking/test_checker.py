"""What the default check lets through, what it refuses, and how much it runs."""

import numpy as np
import pytest
from support import cpu_values, make_model, normal

import qnnconv
from qnnconv.checking import checker, emulation
from qnnconv.checking.reference import CpuSession
from qnnconv.frontend.reader import read_model
from qnnconv.sdk import toolchain
from qnnconv.search import repair

IMAGE = {"x": normal(1, 16, 48, 48)}
ROWS = {"x": normal(8, 32)}


def convert(model, folder, **options):
    return qnnconv.convert(model, folder / "m.bin", cache=False, **options)


def dense():
    return make_model("a = MatMul(x, w)  y = Relu(a)", ROWS, w=normal(32, 32, scale=0.2))


@pytest.fixture
def emulated(monkeypatch):
    """The graph of each run on the emulator."""
    graphs, run = [], emulation.run_binary
    for module in (checker, emulation):
        monkeypatch.setattr(module, "run_binary", lambda path, g, *rest: (graphs.append(g), run(path, g, *rest))[1])
    return graphs


def test_the_default_runs_the_binary_once_and_no_verify_changes_nothing_else(tmp_path, emulated):
    assert 50 < convert(dense(), tmp_path).snr_db["y"] < 90 and len(emulated) == 1
    checked = (tmp_path / "m.bin").read_bytes()
    assert not convert(dense(), tmp_path, verify=False).snr_db and len(emulated) == 1
    assert (tmp_path / "m.bin").read_bytes() == checked


@pytest.mark.parametrize("verify", [None, True, False])
def test_min_snr_always_applies(tmp_path, verify):
    with pytest.raises(qnnconv.UnsupportedModel, match="SNR is below 95 dB"):
        convert(dense(), tmp_path, min_snr=95, verify=verify, inputs=ROWS)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("output", ["m.dlc", "m.onnx"])
def test_other_forms_of_output_are_checked(tmp_path, emulated, output):
    assert qnnconv.convert(dense(), tmp_path / output, cache=False).snr_db["y"] > 50 and len(emulated) == 1


@pytest.mark.parametrize("emulator", [True, False])
def test_each_combined_graph_is_checked(tmp_path, emulated, emulator):
    qnnconv.combine({"a": dense(), "b": dense()}, tmp_path / "m.bin", emulator=emulator)
    assert [graph.name for graph in emulated] == ["a", "b"]
    assert len(list(tmp_path.iterdir())) == 1 + emulator


TIES = {
    "ArgMax": ("y = ArgMax<axis=1>(s)", {}),
    "threshold": ("m = Greater(s, level)  f = Cast<to=1>(m)  y = Mul(f, s)", {"level": 1.0}),
    "rows by TopK": (
        "r = Reshape(s, rows)  t = Transpose(r)  best = ReduceMax<keepdims=0>(t, one) "
        "v, i = TopK(best, k)  y = Gather(t, i)",
        {"rows": [21, -1], "one": [1], "k": [300]},
    ),
}


@pytest.mark.parametrize("name", TIES)
def test_near_ties_are_no_fault(tmp_path, name):
    nodes, constants = TIES[name]
    model = make_model(f"a = Sin(x)  s = Conv(a, w)  {nodes}", IMAGE, w=normal(21, 16, 1, 1, scale=0.4), **constants)
    result = convert(model, tmp_path, inputs=IMAGE, min_snr=45)
    got, want = qnnconv.run(tmp_path / "m.bin", IMAGE)["y"], cpu_values(model, IMAGE)["y"]
    assert np.abs(got - want).max() > 0.5, "some tie has to fall the other way"
    assert result.snr_db["y"] >= 45 and not result.notes


def test_quantized_scores_cannot_hide_behind_boxes(tmp_path):
    w = normal(5, 16, 1, 1, scale=0.25) * np.float32([500, 500, 500, 500, 1]).reshape(5, 1, 1, 1)
    with pytest.raises(qnnconv.UnsupportedModel, match=r"'y' \(Conv\).*leaves less than 20 dB"):
        convert(make_model("y = Conv(x, w)", IMAGE, w=w), tmp_path, precision="w8a8", calibration=[IMAGE], min_snr=20)


def test_a_long_run_is_cut_down_to_its_distinct_blocks(tmp_path, emulated, monkeypatch):
    monkeypatch.setattr(repair, "MAX_WHOLE_SECONDS", 0)
    block = "a{0} = Conv<pads=[1,1,1,1]>(r{0}, w{0})  b{0} = Relu(a{0})  r{1} = Add(b{0}, r{0})"
    nodes = "r0 = Relu(x) " + " ".join(block.format(at, at + 1) for at in range(24)) + " y = Neg(r24)"
    model = make_model(nodes, IMAGE, **{f"w{at}": normal(16, 16, 3, 3, scale=0.03, seed=at) for at in range(24)})
    result = convert(model, tmp_path)
    assert any("each distinct block" in note for note in result.notes) and result.snr_db["y"] > 50
    assert not any("block" in note for note in convert(model, tmp_path, verify=True).notes)
    blocks, whole = (sum(y.op == "Conv2d" for y in graph.order()) for graph in emulated)
    assert 0 < blocks <= whole / 2


def test_a_long_step_shows_progress(tmp_path, monkeypatch):
    monkeypatch.setattr(toolchain, "PROGRESS_SECONDS", 0.001)
    convert(dense(), tmp_path, progress=(said := []).append)
    assert any(line.startswith("Verifying, ") for line in said)


@pytest.mark.parametrize("zero_point", [", zb", ""])
def test_the_reference_does_not_saturate_products_of_unsigned_and_signed_bytes(zero_point):
    a, b = np.full((2, 64), 255, np.uint8), np.full((64, 3), -128, np.int8)
    model = make_model(f"y = MatMulInteger(a, b, za{zero_point})", {"a": a}, b=b, za=np.uint8(1), zb=np.int8(0))
    assert (CpuSession(read_model(model), ["y"]).run({"a": a})["y"] == 64 * 254 * -128).all()
