"""A chip with no estimator gets the nearest chip's figure, which always says whose it is."""

import json
import threading

import pytest

import qnnconv
from qnnconv.outputs.report.page import as_html
from qnnconv.outputs.report.terminal import summary
from qnnconv.sdk import nearest

LABEL = "on SA8255 (the nearest chip to SM8550 that has an estimator)"


def test_the_default_chip_gets_the_figure_that_the_nearest_gets(digits, tmp_path):
    result = qnnconv.convert(digits, tmp_path / "a.bin", report=tmp_path / "a.json")
    other = qnnconv.convert(digits, tmp_path / "b.bin", soc="SA8255", verify=False, estimate=True)
    assert (result.estimate, result.nearest_estimate, other.nearest_estimate) == (None, other.estimate, None)
    report = json.loads((tmp_path / "a.json").read_text())
    assert (report["estimate"], report["nearest_estimate"]) == (None, vars(other.estimate))
    assert all(
        f"{other.estimate.cycles:,} cycles, {LABEL}" in text for text in ("".join(summary(result)), as_html(result))
    )
    cached = qnnconv.convert(digits, tmp_path / "a.bin")
    assert (cached.cached, cached.nearest_estimate) == (True, other.estimate)
    plain = qnnconv.convert(digits, tmp_path / "c.bin", verify=False)
    assert (tmp_path / "a.bin").read_bytes() == (tmp_path / "c.bin").read_bytes()
    assert plain.rewrites == result.rewrites


def test_no_verify_compiles_once_and_its_hint_works(cli, digits, tmp_path):
    command = ["convert", digits, "-o", tmp_path / "a.bin", "--no-verify"]
    assert "SM8550 has no estimator. --estimate gives" in cli(*command).stdout
    assert LABEL in cli(*command, "--estimate").stdout


def test_the_second_compile_runs_beside_the_emulator(digits, tmp_path, monkeypatch):
    both = threading.Barrier(2, timeout=60)

    def meeting(function):
        return lambda *arguments, **keywords: (both.wait(), function(*arguments, **keywords))[1]

    monkeypatch.setattr(nearest, "compile_graphs", meeting(nearest.compile_graphs))
    monkeypatch.setattr(qnnconv.Session, "run", meeting(qnnconv.Session.run))
    assert qnnconv.convert(digits, tmp_path / "a.bin").nearest_estimate


def test_a_failure_of_the_second_compile_is_only_noted(digits, tmp_path, monkeypatch):
    monkeypatch.setattr(nearest, "estimator_for", lambda soc: soc._replace(name="SA0", model=999))
    result = qnnconv.convert(digits, tmp_path / "a.bin")
    assert result.nearest_estimate is None
    assert any("SA0's gave none" in note for note in result.notes)
    assert "--estimate" not in "".join(summary(result))


def test_a_split_model_has_the_sum_of_its_parts(digits, tmp_path):
    options = {"cpu_nodes": ["/7/Conv"], "verify": False, "estimate": True}
    own, other = (qnnconv.convert(digits, tmp_path / "a.onnx", soc=soc, **options) for soc in ("SM8550", "SA8255"))
    assert (own.estimate, own.nearest_estimate.cycles) == (None, other.estimate.cycles)


@pytest.mark.parametrize(("flags", "wanted"), [([], f"cycles, {LABEL}"), (["--no-estimate"], "--estimate gives")])
def test_combine(cli, digits, tmp_path, flags, wanted):
    assert wanted in cli("combine", digits, "-o", tmp_path / "a.bin", *flags).stdout


def test_batch(cli, digits, tmp_path):
    (tmp_path / "jobs.toml").write_text('[[job]]\nmodel = "digits.onnx"')
    shown = cli("batch", tmp_path / "jobs.toml", "-o", tmp_path / "out").output
    assert all(
        "ms (on SA8255, the nearest chip)" in text for text in (shown, (tmp_path / "out/summary.md").read_text())
    )
