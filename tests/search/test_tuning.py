import json

import pytest
from support import make_model, normal

import qnnconv
from qnnconv.search.tuning import read_tuning

X = {"x": normal(1, 200, 64)}
MODEL = make_model("a = MatMul(x, w)\nr = Relu(a)\ny = MatMul(r, w)", X, w=normal(64, 64, scale=0.1))


def test_tuning_improves_on_a_poor_start_and_its_file_gives_the_same_binary(tmp_path):
    (poor := tmp_path / "poor.json").write_text('{"format": 1, "choices": {"token_height": 32, "level": 2}}')
    before = qnnconv.convert(MODEL, tmp_path / "before.bin", soc="SA8255", tuning=poor)
    tuned = qnnconv.convert(MODEL, tmp_path / "m.bin", soc="SA8255", tuning=poor, tune=True, inputs=X, verify=True)
    qnnconv.convert(MODEL, tmp_path / "again.bin", soc="SA8255", tuning=tmp_path / "m.tuning.json")
    assert tuned.floor_cycles <= tuned.estimate.cycles < before.estimate.cycles
    assert (tmp_path / "again.bin").read_bytes() == (tmp_path / "m.bin").read_bytes()


def test_a_chip_with_no_estimator_is_tuned_on_the_nearest(tmp_path):
    model = make_model("y = Relu(x)", X)
    notes = qnnconv.convert(model, tmp_path / "m.bin", soc="SM8850", tune=True).notes
    assert any("SA8797" in note and "SM8850 has no estimator" in note for note in notes)


def test_with_no_time_the_defaults_are_kept(tmp_path):
    result = qnnconv.convert(MODEL, tmp_path / "m.bin", tune=True, tune_seconds=0)
    assert any("kept the defaults" in note for note in result.notes)


def test_a_tuning_file_as_windows_saves_it(tmp_path):
    text = json.dumps({"format": 1, "choices": {"level": 1, "split_heads": False}}, indent=1).replace("\n", "\r\n")
    (file := tmp_path / "t.json").write_bytes(text.encode("utf-8-sig"))
    assert read_tuning(file)[:3:2] == (1, False)


@pytest.mark.parametrize(
    "text", ["", "[]", '{"format": 2, "choices": {}}', '{"format": 1, "choices": {"level": 9}}', '{"format": 1}']
)
def test_a_wrong_tuning_file_is_refused(tmp_path, text):
    (file := tmp_path / "t.json").write_text(text)
    with pytest.raises(qnnconv.QnnconvError, match="not a tuning file"):
        read_tuning(file)


def test_level_1_is_not_used_where_it_gives_noise(tmp_path):
    inputs = {"x": normal(6, 8, 24, 96)}
    nodes = "r = Relu(x)\nc = Conv<group=8, strides=[2,1], pads=[1,1,1,1]>(r, w)\ny = Relu(c)"
    (file := tmp_path / "t.json").write_text('{"format": 1, "choices": {"level": 1}}')
    model = make_model(nodes, inputs, w=normal(8, 1, 3, 3))
    assert (
        qnnconv.convert(model, tmp_path / "m.bin", soc="SA8255", tuning=file, inputs=inputs, verify=True).snr_db["y"]
        > 50
    )
