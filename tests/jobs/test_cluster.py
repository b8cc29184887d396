"""A real scheduler and two workers, on loopback."""

import contextlib
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import psutil
import pytest

import qnnconv

pytest.importorskip("distributed")

MANIFEST = """
[defaults]
model = "split.onnx"
[[job]]
soc = ["SM8550", "SM8650", "SM8750"]
inputs = "digits_inputs.npz"
min_snr = 40
report = "report.json"
[[job]]
precision = "w8a8"
calibration = "lists/input_list.txt"
save_encodings = "encodings.json"
[[job]]
name = "bad"
outputs = ["nothing"]
"""


@pytest.fixture
def cluster(tmp_path_factory, eventually):
    with contextlib.ExitStack() as stack:

        def start(*arguments):
            """In a folder of its own, which holds its cache and temporary files too."""
            home = tmp_path_factory.mktemp("node")
            quiet = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
            environment = os.environ | {"QNNCONV_CACHE_DIR": str(home / "cache"), "TMPDIR": str(home)}
            command = [sys.executable, "-m", "dask", *arguments, *quiet]
            process = stack.enter_context(psutil.Popen(command, cwd=home, env=environment, stderr=subprocess.DEVNULL))
            stack.callback(lambda: process.poll() is None and process.kill())
            return process, home

        card = start("scheduler", "--port", "0", "--scheduler-file", "card.json")[1] / "card.json"
        eventually(lambda: card.exists() and card.read_text().endswith("}"))
        address = json.loads(card.read_text())["address"]
        yield address, [start("worker", address, "--no-nanny", "--nthreads", "1")[0] for _ in range(2)]


def test_a_cluster_gives_the_same_files_though_a_worker_is_killed(cluster, digits, tmp_path, eventually):
    address, workers = cluster
    onnx.save(onnx.load(digits), tmp_path / "split.onnx", save_as_external_data=True, location="weights.data")
    (tmp_path / "lists").mkdir()
    for number, image in enumerate(np.load(tmp_path / "digits_calibration.npz")["image"][:8]):
        image.tofile(tmp_path / f"{number}.raw")
    lines = [f"../{number}.raw" if number % 2 else f"image:={tmp_path}/{number}.raw" for number in range(8)]
    (tmp_path / "lists/input_list.txt").write_text("\n".join(lines))
    (manifest := tmp_path / "jobs.toml").write_text(MANIFEST)

    with ThreadPoolExecutor() as pool:
        running = pool.submit(qnnconv.batch, manifest, tmp_path / "far", scheduler=address)
        [busy, *_] = eventually(lambda: [w for w in workers if any("python" in c.name() for c in w.children())])
        busy.kill()
        outcomes = running.result()
    assert [outcome.status for outcome in outcomes] == ["passed"] * 4 + ["failed"]
    assert "'nothing', which is no tensor" in outcomes[-1].problems[0]

    qnnconv.batch(manifest, tmp_path / "near")
    far, near = (
        {path.relative_to(folder): path.read_bytes().replace(bytes(folder), b"") for path in folder.glob("*/*")}
        for folder in (tmp_path / "far", tmp_path / "near")
    )
    assert len(far) == 8
    assert far == near
