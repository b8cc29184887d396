import dataclasses
import json
import os
import platform
import re
import shutil
import subprocess
import sys
from pathlib import Path
from urllib.parse import unquote

import numpy as np
import onnx
import pytest
from support import assert_close, cpu_values, make_model, normal

import qnnconv
from qnnconv.options import WRITTEN
from qnnconv.outputs.report.page import as_html

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")


def run_dlc(path, inputs):
    loader = [sys.executable, Path(__file__).with_name("dlc_to_binary.py")]
    subprocess.run([*loader, path, path.with_suffix(".bin")], check=True)
    return qnnconv.run(path.with_suffix(".bin"), inputs)


@pytest.mark.skipif((sys.platform, platform.machine()) != ("linux", "x86_64"), reason="the loader knows one ABI")
def test_the_sdk_loads_a_dlc_back_and_it_gives_the_right_values(digits, tmp_path):
    inputs = {"x": normal(1, 4, 32), "ids": np.array([[3, 0, 9, 1]])}
    nodes = "e = Gather(table, ids)  s = Add(x, e)  n = LayerNormalization(s, g)  y = MatMul(n, w)  z = Softmax(y)"
    model = make_model(nodes, inputs, "y z", table=normal(10, 32), g=normal(32), w=normal(32, 8, scale=0.1))
    result = qnnconv.convert(model, dlc := tmp_path / "model.dlc")
    assert result.size_bytes == dlc.stat().st_size
    assert set(re.findall(rb"\d{4}-\d\d-\d\d [\d:]{8}", dlc.read_bytes())) == {b"1980-01-01 00:00:00"}
    assert_close(run_dlc(dlc, inputs), cpu_values(model, inputs))

    inputs = dict(np.load(tmp_path / "digits_inputs.npz"))
    qnnconv.convert(digits, dlc, precision="w8a16", calibration=tmp_path / "digits_calibration.npz")
    assert_close(run_dlc(dlc, inputs), cpu_values(onnx.load(digits), inputs), 0.03)


def test_the_json_report_is_versioned_and_holds_the_estimate(digits, tmp_path):
    result = qnnconv.convert(digits, tmp_path / "a.bin", soc="SA8255", report=tmp_path / "a.json")
    report = json.loads((tmp_path / "a.json").read_text())
    assert report["format"] == 1
    assert report["estimate"] == vars(result.estimate)
    assert report["estimate"]["cycles"] > report["floor_cycles"] > report["estimate"]["uncosted_ops"] == 0
    assert report["inputs"][0].items() >= {"name": "image", "dtype": "float32", "shape": [1, 1, 8, 8]}.items()


@pytest.mark.skipif(CHROMIUM is None, reason="needs Chromium")
def test_the_page_shows_everything_in_a_browser_and_names_stay_text(digits, tmp_path, hostile_name):
    result = qnnconv.convert(digits, tmp_path / "a.bin", soc="SA8255", verify=True, report=tmp_path / "a.html")
    assert (tmp_path / "a.html").read_text(encoding="utf-8") == as_html(result)
    renamed = dataclasses.replace(result.inputs[0], name=hostile_name)
    odd = {"output": hostile_name, "notes": [hostile_name], "inputs": [renamed]}
    (tmp_path / "a.html").write_text(as_html(dataclasses.replace(result, **odd)), encoding="utf-8")
    (tmp_path / "probe.html").write_text("""<iframe src="a.html" width=420 onload="
        const page = this.contentDocument, all = query => [...page.querySelectorAll(query)];
        document.body.textContent = encodeURIComponent(JSON.stringify({
            text: page.body.innerText, headings: all('h2').map(each => each.textContent),
            foreign: all('img, script, a, link, [src]').length, bars: all('.bars div').map(each => each.offsetWidth),
            overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth}))
    "></iframe>""")
    flags = ["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"]
    flags += ["--disable-component-update", "--disable-sync", "--host-resolver-rules=MAP * ~NOTFOUND"]
    flags += ["--allow-file-access-from-files", f"--user-data-dir={tmp_path / 'profile'}", "--dump-dom"]
    flags += ["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []
    dump = subprocess.check_output([CHROMIUM, *flags, (tmp_path / "probe.html").as_uri()], text=True, timeout=120)
    seen = json.loads(unquote(re.search(r"%7B\S*%7D", dump)[0]))
    wanted = {"Inputs and outputs", "Estimated time", "Estimated memory traffic", "Ops by kind", "Rewrites applied"}
    wanted.add("Accuracy by layer")
    assert all(f"{row.name}\t{row.op}" in seen["text"] for row in result.layers.rows)
    assert len(result.layers.rows) > 3
    assert wanted <= set(seen["headings"])
    figures = (result.estimate.cycles, result.floor_cycles, result.estimate.read_bytes)
    for text in [
        *(f"{figure:,}" for figure in figures),
        f"{result.snr_db['logits']} dB",
        *result.ops,
        *result.rewrites,
    ]:
        assert text in seen["text"]
    assert seen["text"].count("<img src=x onerror=alert(1)>]]>&amp;") == 3
    assert (seen["foreign"], seen["overflow"]) == (0, 0)
    assert seen["bars"][0] > seen["bars"][1] > 0


@pytest.mark.parametrize("cache", [True, False])
def test_no_output_overwrites_a_source_or_another_output(digits, tmp_path, cache):
    onnx.save(onnx.load(digits), digits, save_as_external_data=True, location="weights.bin")
    (tmp_path / "link.bin").symlink_to(digits)
    (tmp_path / "hard.bin").hardlink_to(tmp_path / "digits_inputs.npz")
    (tmp_path / "0.raw").write_bytes(bytes(256))
    (tmp_path / "list.txt").write_text("0.raw\n")
    given = {"inputs": tmp_path / "digits_inputs.npz", "calibration": tmp_path / "list.txt", "precision": "w8a8"}
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    for option in WRITTEN:
        for name in ("digits.onnx", "weights.bin", "link.bin", "hard.bin", "list.txt", "0.raw"):
            with pytest.raises(qnnconv.UsageError, match="would overwrite"):
                qnnconv.convert(digits, cache=cache, **given | {"output": tmp_path / "a.bin", option: tmp_path / name})
    with pytest.raises(qnnconv.UsageError, match="two of the outputs"):
        qnnconv.convert(digits, tmp_path / "a.bin", report=tmp_path / "x/../a.bin", cache=cache)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_a_late_failure_leaves_no_new_file_and_the_earlier_output_whole(digits, tmp_path):
    (tmp_path / "a.bin").write_bytes(b"earlier")
    before = set(tmp_path.iterdir())
    options = {"precision": "w8a8", "calibration": tmp_path / "digits_calibration.npz", "verify": True, "min_snr": 200}
    options |= {"report": tmp_path / "new/a.html", "save_encodings": tmp_path / "a.json"}
    with pytest.raises(qnnconv.QnnconvError, match="200 dB"):
        qnnconv.convert(digits, tmp_path / "a.bin", **options)
    assert set(tmp_path.iterdir()) == before
    assert (tmp_path / "a.bin").read_bytes() == b"earlier"
