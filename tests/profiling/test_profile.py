import json

import onnx
import pytest
from support import make_model, normal

import qnnconv

X = {"x": normal(1, 64, 32, 32)}


def named(nodes, inputs, **constants):
    model = make_model(nodes, inputs, **constants)
    for node in model.graph.node:
        node.name = node.output[0]
    return model


NETWORK = named(
    """
    first = Conv(x, thin) one = Relu(first) heavy = Conv<pads=[2,2,2,2]>(one, wide) scaled = Mul(heavy, half)
    two = Relu(scaled) y = Conv(two, back)
    """,
    X,
    thin=normal(64, 64, 1, 1, scale=0.1),
    wide=normal(256, 64, 5, 5, scale=0.02),
    back=normal(32, 256, 1, 1, scale=0.05),
    half=0.5,
)
# A large window with no padding does not go to the HTP's fast kernels.
CLIFF = named("r = Relu(x) y = MaxPool<kernel_shape=[40,40]>(r)", {"x": normal(1, 64, 96, 96)})


def test_the_rows_name_the_costly_node_and_add_up_to_the_estimate(tmp_path):
    profile = qnnconv.profile(NETWORK, soc="SA8255")
    top = profile.costliest()[0]
    assert (top.nodes, top.op, top.shape) == (["heavy", "two"], "Conv", [1, 32, 32, 256])
    assert top.floor_cycles == 32 * 32 * 256 * 64 * 25 // 4096 < top.cycles
    assert profile.cycles == qnnconv.convert(NETWORK, tmp_path / "m.bin", soc="SA8255").estimate.cycles
    assert sum(row.cycles for row in profile.layers) == profile.attributed_cycles
    assert profile.attributed_cycles == pytest.approx(profile.cycles, rel=0.25)


def test_a_quantized_model_is_profiled_in_its_own_precision():
    fast, slow = (qnnconv.profile(NETWORK, **options) for options in ({"precision": "w8a8", "calibration": X}, {}))
    heavy = next(row for row in fast.layers if row.nodes[0] == "heavy")
    assert heavy.floor_cycles <= heavy.cycles < slow.costliest()[0].cycles / 2


def test_the_command_lists_the_top_rows_and_writes_them_all(cli, tmp_path):
    onnx.save(NETWORK, model := tmp_path / "m.onnx")
    shown = cli("profile", model, "--rows", 1, "--report", report := tmp_path / "p.json").stdout.splitlines()
    stored = json.loads(report.read_text())
    assert "'heavy' and 1 more" in shown[1]
    assert shown[2].startswith(f"and {len(stored['layers']) - 1} more layers")
    assert f"The estimate for {stored['soc']} is {stored['cycles']:,} cycles" in shown[4]
    assert f"add up to {stored['attributed_cycles'] / stored['cycles']:.0%}" in shown[5]


def test_a_report_never_replaces_the_model(cli, digits):
    before = digits.read_bytes()
    assert cli("profile", digits, "--report", digits).exit_code
    assert digits.read_bytes() == before


def test_names_stay_text(cli, hostile_model, tmp_path):
    result = cli("profile", hostile_model("Relu"), "--report", page := tmp_path / "p.html")
    assert "onerror" in result.stdout
    assert "\x1b" not in result.stdout
    assert "&lt;img src=x" in page.read_text()
    assert "<img" not in page.read_text()


@pytest.mark.parametrize("output", ["m.bin", "m.onnx"])
def test_a_conversions_html_report_has_the_profile(tmp_path, output):
    assert qnnconv.convert(NETWORK, tmp_path / output, report=tmp_path / "r.json").profile is None
    for is_cached in (False, True):
        result = qnnconv.convert(NETWORK, tmp_path / output, report=(page := tmp_path / "r.html"))
        assert result.cached == is_cached
        assert "<code>heavy, two</code>" in page.read_text()


def test_a_conversion_far_above_its_floor_names_the_layers(tmp_path):
    def notes(model, **options):
        result = qnnconv.convert(model, tmp_path / "m.bin", soc="SA8255", verify=False, **options)
        return [note for note in result.notes if "times their floor" in note]

    assert "The costliest layers are 'y' (MaxPool" in notes(CLIFF, estimate=True)[0]
    assert "`qnnconv profile` names the layers" in notes(CLIFF)[0]
    assert not notes(NETWORK, estimate=True)
