import os
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import numpy as np
import onnx
import pytest
from support import assert_close, make_model, normal

import qnnconv
from qnnconv.frontend.catalogue import ops_page
from qnnconv.frontend.reader import NEWEST_OPSET

DOCS = Path(__file__).parents[2] / "docs"


def block(language):
    page = (DOCS / "guides/writing-a-builder.md").read_text("utf-8")
    return re.search(f"```{language}\n(.*?)```", page, re.S)[1]


@pytest.fixture
def command(tmp_path):
    """Runs qnnconv with the example package on the path, laid out as an installer leaves it."""
    project = tomllib.loads(block("toml"))["project"]
    ((group, entries),) = project["entry-points"].items()
    (info := tmp_path / "snake_builder-1.0.dist-info").mkdir()
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {project['name']}\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(f"[{group}]\n" + "".join(f"{k} = {v}\n" for k, v in entries.items()))
    (tmp_path / "snake_builder.py").write_text(block("python"))
    paths = os.pathsep.join([str(tmp_path), str(DOCS.parent)])

    def run(*arguments):
        line, environment = [sys.executable, "-m", "qnnconv", *arguments], os.environ | {"PYTHONPATH": paths}
        return subprocess.run(line, env=environment, cwd=tmp_path, capture_output=True, text=True)

    return run


def test_the_example_package_converts_its_op(tmp_path, command):
    x, gain = normal(2, 8), normal(8)
    model = make_model("y = com.example.Snake<alpha=0.5>(x, gain)", {"x": x}, gain=gain)
    onnx.save(model, tmp_path / "model.onnx")
    assert "no builder" in qnnconv.check(model)[0].reason
    assert command("model.onnx", "-o", "model.bin").returncode == 0
    assert_close(qnnconv.run(tmp_path / "model.bin", {"x": x}), {"y": (x + np.sin(x / 2) ** 2 * 2) * gain})
    assert re.search(r"com\.example\.Snake +alpha must not be zero", command("ops").stdout)


def test_a_package_that_does_not_load_is_named(tmp_path, command):
    (tmp_path / "snake_builder.py").write_text("import something_absent")
    failure = command("ops")
    assert failure.returncode == 1 and "snake_builder" in failure.stderr and "Traceback" not in failure.stderr


@pytest.mark.skipif(onnx.defs.onnx_opset_version() != NEWEST_OPSET, reason="another onnx defines other functions")
def test_the_page_of_ops_is_current():
    page = (DOCS / "reference/ops.md").read_text("utf-8")
    assert page == ops_page(), "python -m qnnconv.frontend.catalogue > docs/reference/ops.md"


SCALING_BUILDER = """
from pathlib import Path
from qnnconv.frontend.builder import OpBuilder, register

@register("Scale", domain="com.example")
class Scale(OpBuilder):
    def build(self, x):
        import helper
        return x * (helper.FACTOR * float(Path(__file__).with_name("gain.txt").read_text()))
"""


@pytest.mark.parametrize(
    ("arguments", "output"),
    [("model.onnx -o model.bin", "model.bin"), ("batch jobs.toml -o .", "model-SM8650-fp16/model.bin")],
)
def test_the_cache_follows_whatever_a_plug_in_reads(tmp_path, command, monkeypatch, arguments, output):
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")  # which would hide an edit within the same second
    x = normal(2, 8)
    onnx.save(make_model("y = com.example.Scale(x)", {"x": x}), tmp_path / "model.onnx")
    (tmp_path / "jobs.toml").write_text('[[job]]\nmodel = "model.onnx"\nsoc = "SM8650"')
    (tmp_path / "snake_builder.py").write_text(SCALING_BUILDER)
    for factor, gain, is_hit in [(2, 1, False), (2, 3, False), (5, 3, False), (2, 3, True)]:
        (tmp_path / "helper.py").write_text(f"FACTOR = {factor}")
        (tmp_path / "gain.txt").write_text(str(gain))
        assert ("cache" in command(*arguments.split()).stdout) == is_hit
        assert_close(qnnconv.run(tmp_path / output, {"x": x}), {"y": x * factor * gain})
