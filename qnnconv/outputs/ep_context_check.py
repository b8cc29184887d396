"""Running an EPContext model in ONNX Runtime's QNN provider. That happens in a child, as the SDK may abort."""

import pickle
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from qnnconv.checking.checker import RUINED_DB
from qnnconv.errors import QnnconvError, SdkError
from qnnconv.files.staging import scratch_folder
from qnnconv.graph import Array
from qnnconv.options import Options
from qnnconv.passes.plan import Plan
from qnnconv.samples.snr import output_snr_db
from qnnconv.sdk.children import own_environment
from qnnconv.sdk.chips import find_soc
from qnnconv.sdk.locate import find_sdk
from qnnconv.sdk.probes import why_not_run
from qnnconv.sdk.toolchain import Toolchain

_NO_PROVIDER = 3  # the child's exit status


class CannotRunHere(Exception):
    """The machine or the install is at fault, and not the model."""


def verify_in_onnx_runtime(
    model: Path, feeds: Mapping[str, Array], expected: Mapping[str, Array], options: Options, toolchain: Toolchain
) -> dict[str, float]:
    """Each output's SNR. The items of a sequence are compared as one tensor, and strings by being equal."""
    wanted = {name: _as_array(x) for name, x in expected.items()}
    if reason := why_not_run(find_soc(options.soc, options.sdk), toolchain):
        raise CannotRunHere(reason)
    got = _run_in_child(model, feeds, options)
    for name, want in wanted.items():
        if got[name].size != want.size:  # it depends on the data, and so on the HTP's rounding
            raise QnnconvError(f"output {name!r} has shape {list(got[name].shape)}, and on the CPU {list(want.shape)}")
        if want.dtype.kind == "U":
            wanted[name], got[name] = np.ones(want.shape, bool), want == got[name]
    ratios = {name: output_snr_db(want, got[name]) for name, want in wanted.items()}
    least = RUINED_DB if options.quantizes and options.min_snr is None else Plan.from_options(options).min_snr
    if low := ", ".join(f"{name!r} {ratio} dB" for name, ratio in ratios.items() if ratio < least):
        raise QnnconvError(
            f"in ONNX Runtime, the model's SNR is below {least:g} dB: {low}. `qnnconv compare` finds where"
        )
    return ratios


def _run_in_child(model: Path, feeds: Mapping[str, Array], options: Options) -> dict[str, Array]:
    sdk, soc = find_sdk(options.sdk), find_soc(options.soc, options.sdk)
    backend = sdk.library("QnnHtp")
    with scratch_folder() as folder:
        (arrays := folder / "arrays").write_bytes(pickle.dumps(dict(feeds)))
        command = [sys.executable, "-P", "-m", __name__, str(model), str(arrays), str(backend), str(soc.model)]
        child = subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            capture_output=not options.verbose,
            env=sdk.environment(own_environment()),
            check=False,
        )
        if child.returncode == _NO_PROVIDER:
            raise CannotRunHere("the installed onnxruntime and onnxruntime-qnn do not work together")
        if child.returncode:
            complaint = (child.stderr or b"").decode(errors="replace").strip().rpartition("\n")[2]
            raise SdkError(f"ONNX Runtime's QNN provider cannot run the model: {complaint or child.returncode}")
        return pickle.loads(arrays.read_bytes())  # which our own child wrote, in a private folder


def _as_array(value: Any) -> Array:
    """A tensor or a sequence as one array, in which strings can be compared."""
    array = np.concatenate(value, None) if isinstance(value, list) and value else np.asarray(value)
    return array.astype(str) if array.dtype == object else array


def _child(model: str, arrays: str, backend: str, soc_model: str) -> None:
    """Replaces the inputs in `arrays` with the outputs."""
    import onnxruntime as ort
    import onnxruntime_qnn as qnn

    ort.register_execution_provider_library(qnn.EP_NAME, qnn.get_library_path())
    settings = ort.SessionOptions()
    devices = [device for device in ort.get_ep_devices() if device.ep_name == qnn.EP_NAME]
    settings.add_provider_for_devices(devices[:1], {"backend_path": backend, "soc_model": soc_model})
    try:
        session = ort.InferenceSession(model, settings, enable_fallback=False)
    except Exception as error:  # the library raises nothing narrower
        if "ort_version_supported" in str(error):  # as ONNX Runtime 1.32 says of wheel 2.3's provider
            sys.exit(_NO_PROVIDER)
        raise
    values = session.run(None, pickle.loads(Path(arrays).read_bytes()))
    Path(arrays).write_bytes(pickle.dumps({info.name: _as_array(x) for info, x in zip(session.get_outputs(), values)}))


if __name__ == "__main__":
    _child(*sys.argv[1:])
