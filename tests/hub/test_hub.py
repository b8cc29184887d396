"""The real qai_hub client against a server on loopback, whose one device is the emulator."""

import email
import io
import json
import signal
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

import numpy as np
import onnx
import pytest
from support import make_model, normal

import qnnconv

qai_hub = pytest.importorskip("qai_hub")
h5py = pytest.importorskip("h5py")
pb, datasets = qai_hub.public_api_pb2, qai_hub.util.dataset_entries_converters

TOKEN = "secret0token0of0the0test"
DEVICES = [
    pb.Device(name="Phone", attributes=["framework:qnn", "soc-model:43"]),
    pb.Device(name="Car without QNN", attributes=["soc-model:52"]),
    pb.Device(name="Car (Proxy)", attributes=["framework:qnn", "soc-model:52"]),
    pb.Device(name="Car", attributes=["framework:qnn", "soc-model:52"]),
]


class Service(ThreadingHTTPServer):
    versions = ("2.40", "9.1", "3.0")
    state, reason, noise, refuses = pb.JOB_STATE_DONE, "", 0.0, False
    model = inputs = job = None

    def reply(self, method, path, query, body):
        url = f"http://127.0.0.1:{self.server_port}/files"
        match method, *path.removeprefix("/api/v1").strip("/").split("/"):
            case "GET", "devices":
                wanted = set(query.get("attributes", ()))
                found = [d for d in DEVICES if wanted <= set(d.attributes) and d.name in query.get("name", [d.name])]
                return pb.DeviceList(devices=found)
            case "GET", "frameworks":
                offered = [pb.Framework(name="QAIRT", api_version=v, full_version=f"{v}.0.1") for v in self.versions]
                return pb.FrameworkList(frameworks=offered)
            case "GET", "models", _, "multipart_upload":
                parts = {"urls": [f"{url}/model"], "upload_id": "u", "max_part_size": 2**30}
                return pb.FileUploadResponse(multipart_url=parts)
            case "PUT", "files", "model":
                self.model = body
            case "GET", "datasets", _, "upload_url":
                return pb.FileUploadResponse(url={"url": f"{url}/inputs", "file_field_name": "file"})
            case "POST", "files", "inputs":
                self.inputs = datasets.h5_to_dataset_entries(h5py.File(io.BytesIO(body)))
            case "POST", "jobs":
                self.job = pb.Job.FromString(body).inference_job
            case "GET", "jobs", _:
                return pb.Job(inference_job={"job_state": self.state, "failure_reason": self.reason})
            case "GET", "jobs", _, "result":
                detail = {"execution_time": 1234, "major_version": 1}
                return pb.JobResult(inference_job_result={"output_dataset_id": "d2", "detail": detail})
            case "GET", "datasets", "d2":
                return pb.Dataset(dataset_id="d2", permanent=True)
            case "GET", "datasets", _, "download_data":
                return pb.FileDownloadResponse(url={"url": f"{url}/outputs", "filename": "outputs.h5"})
            case "GET", "files", "outputs":
                return self.outputs()
        return pb.CreateUpdateResponse(id="x1")

    def outputs(self):
        self.binary.write_bytes(self.model)
        graph = self.job.options.partition("context_enable_graphs=")[2] or None
        results = qnnconv.run(self.binary, {name: samples[0] for name, samples in self.inputs.items()}, graph=graph)
        with h5py.File(content := io.BytesIO(), "w") as file:
            datasets.dataset_entries_to_h5({name: [y + self.noise] for name, y in results.items()}, file)
        return content.getvalue()


class Handler(BaseHTTPRequestHandler):
    def answer(self):
        url, body = urlsplit(self.path), self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.headers.get_content_maintype() == "multipart":
            form = email.message_from_bytes(f"Content-Type: {self.headers['Content-Type']}\n\n".encode() + body)
            body = form.get_payload()[-1].get_payload(decode=True)
        if url.path.startswith("/api") and (self.server.refuses or self.headers["Authorization"] != f"token {TOKEN}"):
            status, reply = 403, f"{self.headers['Authorization']} is not allowed".encode()
        else:
            status, reply = 200, self.server.reply(self.command, url.path, parse_qs(url.query), body)
        reply = reply if isinstance(reply, bytes) else reply.SerializeToString()
        self.send_response(status)
        for name, value in {"Content-Type": "application/x-protobuf", "Content-Length": len(reply), "ETag": 1}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(reply)

    do_GET = do_POST = do_PUT = do_PATCH = answer

    def log_message(self, *_):
        pass


@pytest.fixture(autouse=True)
def service(tmp_path, monkeypatch):
    """Every test has it, as the client would otherwise read the user's own settings."""
    with Service(("127.0.0.1", 0), Handler) as server:
        server.binary, url = tmp_path / "uploaded.bin", f"http://127.0.0.1:{server.server_port}"
        (tmp_path / "client.ini").write_text(f"[api]\napi_token = {TOKEN}\napi_url = {url}\nweb_url = {url}\n")
        monkeypatch.setenv("QAIHUB_CLIENT_INI", str(tmp_path / "client.ini"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(qai_hub.client.Job, "_polling_interval", 0.25)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


@pytest.fixture
def binary(digits, tmp_path):
    qnnconv.convert(digits, path := tmp_path / "digits.ctx", soc="SA8255", report=tmp_path / "report.json")
    return path


def test_profile_shows_the_measured_time_beside_the_estimate(cli, service, binary, tmp_path):
    run = cli("hub", "profile", binary, "--estimate", tmp_path / "report.json")
    cycles = json.loads((tmp_path / "report.json").read_text())["estimate"]["cycles"]
    assert run.exit_code == 0
    assert all(text in run.output for text in ("Ran on Car, with QNN 3.0", "1.234 ms", f"{cycles:,} cycles"))
    assert (service.model, service.inputs) == (binary.read_bytes(), None)
    assert (service.job.device.name, service.job.options) == ("Car", "--qairt_version 3.0")


def test_verify_compares_the_devices_outputs_with_the_cpus(cli, service, binary, digits, tmp_path):
    command = ["hub", "verify", binary, digits, "--inputs", tmp_path / "digits_inputs.npz", "--device", "car (proxy)"]
    run = cli(*command)
    assert run.exit_code == 0
    assert all(text in run.output for text in ("Car (Proxy)", "'logits'", "on the device", "in ONNX Runtime"))
    assert service.inputs["image"][0].shape == (1, 1, 8, 8)
    service.noise = 1.0
    run = cli(*command)
    assert run.exit_code == 1
    assert "which is too low" in run.output


def test_verify_follows_the_layout_and_types_at_the_binarys_ports(cli, service, digits, tmp_path):
    options = {"precision": "w8a16", "calibration": tmp_path / "digits_calibration.npz", "io_type": "quantized"}
    qnnconv.convert(digits, binary := tmp_path / "a.bin", io_layout="nhwc", **options)
    run = cli("hub", "verify", binary, digits, "--inputs", tmp_path / "digits_inputs.npz", "--io-layout", "nhwc")
    assert run.exit_code == 0, run.output
    assert (service.inputs["image"][0].shape, service.inputs["image"][0].dtype) == ((1, 8, 8, 1), "uint16")


def test_verify_takes_one_graph_of_several(cli, service, digits, tmp_path):
    other = make_model("y = Relu(x)", {"x": normal(1, 8)})
    qnnconv.combine({"other": other, "digits": digits}, binary := tmp_path / "both.bin", soc="SA8255", verify=False)
    assert "Choose with --graph" in cli("hub", "verify", binary, digits).output
    run = cli("hub", "verify", binary, digits, "--graph", "digits")
    assert run.exit_code == 0, run.output
    assert "'logits'" in run.output


def test_profile_sends_indices_that_are_in_range(cli, service, tmp_path):
    inputs = {"ids": np.array([[2, 0, 1]]), "x": normal(1, 3, 8)}
    onnx.save(make_model("e = Gather(t, ids)  y = Add(e, x)", inputs, t=normal(3, 8)), tmp_path / "m.onnx")
    qnnconv.convert(tmp_path / "m.onnx", binary := tmp_path / "m.bin", report=tmp_path / "m.json")
    run = cli("hub", "profile", binary, "--estimate", tmp_path / "m.json")
    assert all(text in run.output for text in ("Ran on Phone", "for SA8255"))
    assert list(service.inputs) == ["ids", "x"]
    assert service.outputs()  # the emulator, like a device, aborts on an index that is out of range
    np.savez(tmp_path / "in.npz", **inputs)
    assert cli("hub", "profile", binary, "--inputs", tmp_path / "in.npz").exit_code == 0
    assert service.inputs["ids"][0].tolist() == [[2, 0, 1]]


def test_nothing_is_uploaded_that_cannot_run(cli, service, binary, digits, tmp_path, hostile_model):
    assert "'Phone' is none of the devices with SA8255" in cli("hub", "profile", binary, "--device", "Phone").output
    assert "not made from this model" in cli("hub", "verify", binary, hostile_model("Relu")).output
    qnnconv.convert(digits, tmp_path / "other.bin", soc="SM8650")
    assert "no device has the binary's SM8650" in cli("hub", "profile", tmp_path / "other.bin").output
    service.versions = ("2.9", "2.40")
    assert "or newer, but the service has 2.9, 2.40" in cli("hub", "profile", binary).output
    assert service.model is service.job is None


def test_failures_and_time_outs_are_named_without_the_token(cli, service, binary, tmp_path):
    service.state = pb.JOB_STATE_PROVISIONING_DEVICE
    runs = {"not done after 1 s": cli("hub", "profile", binary, "--timeout", 1)}
    service.state, service.reason = pb.JOB_STATE_FAILED, f"no memory for {TOKEN}"
    runs["failed on Car: no memory for <token>"] = cli("hub", "profile", binary)
    service.refuses = True
    runs["<token> is not allowed"] = cli("hub", "profile", binary)
    (settings := tmp_path / "client.ini").write_text(settings.read_text() + f"{TOKEN}\n")
    runs["qai-hub configure"] = cli("hub", "profile", binary)
    for message, run in runs.items():
        assert run.exit_code == 1
        assert message in run.output
        assert TOKEN not in run.output


def test_a_manifest_uploads_only_the_jobs_that_ask_and_pass(cli, service, digits, tmp_path):
    job, manifest = '[[job]]\nmodel = "digits.onnx"\n', tmp_path / "jobs.toml"
    manifest.write_text(f'{job}{job}name = "big"\nhub = "profile"\nmax_size_mb = 0')
    assert "1 of 2 jobs passed" in cli("batch", manifest, "-o", tmp_path / "out").output
    assert service.model is None
    manifest.write_text(f'{job}hub = "verify"\n{job}name = "timed"\nhub = "profile"')
    assert cli("batch", manifest, "-o", tmp_path / "out").exit_code == 0
    assert (tmp_path / "out/summary.md").read_text().count("1.234 ms") == 2
    service.noise = 5.0
    assert "SNR on Phone is too low" in cli("batch", manifest, "-o", tmp_path / "out").output
    assert not any(TOKEN.encode() in path.read_bytes() for path in tmp_path.glob("out/*.*"))


@pytest.mark.skipif(sys.platform == "win32", reason="POSIX signals")
def test_ctrl_c_does_not_wait_for_a_device(service, digits, tmp_path, eventually):
    def heed_ctrl_c():  # a background job, as CI may be, would pass on an ignored SIGINT
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    service.state = pb.JOB_STATE_PROVISIONING_DEVICE
    (tmp_path / "jobs.toml").write_text('[[job]]\nmodel = "digits.onnx"\nhub = "profile"')
    command = [sys.executable, "-m", "qnnconv", "batch", tmp_path / "jobs.toml", "-o", tmp_path / "out"]
    with subprocess.Popen(command, preexec_fn=heed_ctrl_c) as run:
        try:
            eventually(lambda: service.job)
            run.send_signal(signal.SIGINT)
            assert run.wait(30) == 1
        finally:
            run.kill()


def test_the_client_is_imported_only_when_used():
    script = "import sys, qnnconv.hub, qnnconv.jobs.running; assert not {'qai_hub', 'distributed'} & sys.modules.keys()"
    subprocess.run([sys.executable, "-c", script], check=True)
