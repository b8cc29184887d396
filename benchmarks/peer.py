"""Convert with the peer, ONNX Runtime's QNN provider, keeping the whole model on the HTP.

    python benchmarks/peer.py MODEL FOLDER LEVEL

Writes FOLDER/peer_ctx.onnx, its binary, and FOLDER/profile.csv with Qualcomm's estimate for SA8255.
"""

import csv
import os
import sys
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # before anything imports ONNX Runtime

import onnxruntime as ort
import onnxruntime_qnn as qnn


def session(model: Path, provider: dict[str, str], config: dict[str, str]) -> ort.InferenceSession:
    if not any(device.ep_name == qnn.EP_NAME for device in ort.get_ep_devices()):
        ort.register_execution_provider_library(qnn.EP_NAME, qnn.get_library_path())
    options = ort.SessionOptions()
    for key, value in {"session.disable_cpu_ep_fallback": "1", **config}.items():
        options.add_session_config_entry(key, value)
    settings = {"backend_path": qnn.get_qnn_htp_path(), "soc_model": "52", "offload_graph_io_quantization": "0"}
    options.add_provider_for_devices([d for d in ort.get_ep_devices() if d.ep_name == qnn.EP_NAME], settings | provider)
    return ort.InferenceSession(model, options, enable_fallback=False)


def convert(model: Path, folder: Path, level: int) -> None:
    profile = {"profiling_level": "basic", "profiling_file_path": str(folder / "profile.csv")}
    context = {
        "ep.context_enable": "1",
        "ep.context_embed_mode": "0",
        "ep.context_file_path": str(folder / "peer_ctx.onnx"),
    }
    session(model, {"htp_graph_finalization_optimization_mode": str(level), **profile}, context)


def estimate(folder: Path) -> tuple[int, int]:
    """Cycles, and the number of ops that the estimator has no cost for."""
    rows = list(csv.DictReader((folder / "profile.csv").read_text(errors="replace").splitlines()))

    def total(event: str) -> int:
        return sum(int(row["Time"]) for row in rows if row["Event Identifier"].startswith(event))

    return total("Simulated (Accelerator exec cycles)"), total("Missing Ops")


if __name__ == "__main__":
    convert(Path(sys.argv[1]), Path(sys.argv[2]), int(sys.argv[3]))
