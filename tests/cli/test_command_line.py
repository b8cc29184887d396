import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from support import cpu_values, make_model, normal

import qnnconv
from qnnconv.pipeline import STAGES
from qnnconv.sdk.chips import find_soc

MODELS = Path(__file__).parents[2] / "models"
DIGITS, DIGIT = MODELS / "digits.onnx", MODELS / "digits_inputs.npz"
STAGE_NAMES = {stage.__name__ for stage in STAGES}


def run(*arguments, python=()):
    command = [sys.executable, *python, "-m", "qnnconv", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True)


def test_convert_inspect_and_run(tmp_path):
    binary, report, outputs = tmp_path / "m.bin", tmp_path / "r.json", tmp_path / "out.npz"
    converted = run(DIGITS, "-o", binary, "--soc", "sa8775p", "--report", report, "--verify", "--inputs", DIGIT)
    assert converted.returncode == 0
    assert all(word in converted.stdout for word in ("SA8255", "QNN 2.", "'image' float32[1, 1, 8, 8]", "cycles", "dB"))
    assert "LIBNATIVE" not in converted.stdout + converted.stderr
    assert f"{json.loads(report.read_text())['estimate']['cycles']:,} cycles" in converted.stdout
    assert "SA8255 (model 52)" in run("inspect", binary).stdout
    assert run("run", binary, "--inputs", DIGIT, "-o", outputs).returncode == 0
    expected = cpu_values(onnx.load(DIGITS), dict(np.load(DIGIT)))["logits"]
    np.testing.assert_allclose(np.load(outputs)["logits"], expected, atol=0.05)


def test_verbose_shows_the_sdks_log(tmp_path):
    log = run(DIGITS, "-o", tmp_path / "m.bin", "-v", "--no-cache").stderr
    assert "<W>" in log
    assert "--- graph" not in log


def listed_stages(log, graph):
    return set(re.findall(rf"^--- graph '{graph}' after (\w+)$", log, re.M))


def test_twice_verbose_lists_the_graph_after_each_stage(tmp_path):
    log = run(DIGITS, "-o", tmp_path / "m.bin", "-vv").stderr
    assert listed_stages(log, r"\w+") == STAGE_NAMES
    assert re.search(r"= Conv2d\(.*: float16\[.*# '/0/Conv'", log)


def test_twice_verbose_lists_each_graph_of_a_combined_binary(tmp_path):
    graphs = ["--graph", "exact", "--graph", "small", "--precision", "w8f16"]
    log = run("combine", DIGITS, "-o", tmp_path / "m.bin", "--no-emulator", "-vv", *graphs).stderr
    assert listed_stages(log, "exact") == listed_stages(log, "small") == STAGE_NAMES


def test_the_option_that_an_open_dimension_prints_can_be_pasted(tmp_path):
    model = make_model("y = Relu(x)", {"x": normal(2, 3)})
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "batch"
    onnx.save(model, path := tmp_path / "m.onnx")
    refused = run(path, "-o", tmp_path / "m.bin")
    assert refused.returncode == 1
    assert "float32[1, 3]" in run(path, "-o", tmp_path / "m.bin", *refused.stderr.split()[-2:]).stdout


def test_every_obstacle_is_listed_and_the_earlier_output_stays(tmp_path):
    onnx.save(make_model("y = NonZero(x)\nz = acme.Blend(x)", {"x": normal(3)}, "y z"), path := tmp_path / "m.onnx")
    (binary := tmp_path / "m.bin").write_bytes(b"earlier")
    for outcome in (run("check", path), run(path, "-o", binary)):
        text = outcome.stdout + outcome.stderr
        assert (outcome.returncode, "NonZero" in text, "Blend" in text, "Traceback" in text) == (1, True, True, False)
    assert binary.read_bytes() == b"earlier"


@pytest.mark.parametrize("wrong", [["--soc", "SM8551"], ["--dim", "batch"], ["--input-shape", "nobody=1"], ["--nope"]])
def test_wrong_usage_exits_with_2(tmp_path, wrong):
    assert run(DIGITS, "-o", tmp_path / "m.bin", *wrong).returncode == 2


def test_help_and_conversions_import_nothing_slow(tmp_path):
    def imported(*arguments):
        return {
            line.split("|")[-1].strip() for line in run(*arguments, python=["-X", "importtime"]).stderr.splitlines()
        }

    assert "click" in (for_help := imported("--help"))
    assert "numpy" not in for_help
    assert not {"onnx", "onnxruntime"} & imported(DIGITS, "-o", tmp_path / "m.bin", "--no-verify")
    assert "onnx" not in imported(DIGITS, "-o", tmp_path / "m.bin")
    assert "msgspec" not in imported(DIGITS, "-o", tmp_path / "m.bin", "--no-cache")


def test_lists():
    assert "Snapdragon 8 Gen 3" in run("socs").stdout
    assert {"Conv", "Einsum", "GatherND"} <= set(run("ops").stdout.split())


@pytest.mark.parametrize("name", ["SM8650", "sm8650", "Snapdragon 8 Gen 3", "8gen3", "snapdragon-8-gen-3"])
def test_a_chip_goes_by_number_or_marketing_name(name):
    assert find_soc(name).model == 57


def test_a_chip_with_no_fp16_refuses_a_float_model(tmp_path):
    with pytest.raises(qnnconv.UnsupportedModel, match="QCS6490 has no fp16"):
        qnnconv.convert(DIGITS, tmp_path / "m.bin", soc="QCS6490")


def test_the_api_refuses_an_unknown_choice(tmp_path):
    with pytest.raises(qnnconv.UsageError, match="io_layout is one of model, nhwc"):
        qnnconv.convert(DIGITS, tmp_path / "m.bin", io_layout="NWHC")
