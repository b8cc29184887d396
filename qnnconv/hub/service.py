"""One inference job on AI Hub, through Qualcomm's own client."""

import contextlib
import math
import re
import shlex
import shutil
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from qnnconv.errors import QnnconvError
from qnnconv.files import PathLike
from qnnconv.files.staging import scratch_folder
from qnnconv.graph import Array
from qnnconv.samples.arrays import Port
from qnnconv.sdk.runtime import BinaryInfo


@dataclass(frozen=True)
class OutputComparison:
    """One output of a real device against ONNX Runtime's."""

    name: str
    snr_db: float
    passed: bool
    on_device: str  # the first few values
    on_cpu: str


@dataclass(frozen=True)
class DeviceRun:
    device: str
    runtime: str  # the QNN version that it ran on
    url: str  # the job's page on AI Hub
    microseconds: int
    outputs: Sequence[OutputComparison] = ()


def can_upload(port: Port) -> bool:
    """Of the types that a binary's inputs can have, the client refuses only this one."""
    return port.dtype.name != "uint32"


def measure(
    binary: PathLike,
    info: BinaryInfo,
    graph: str | None,
    inputs: Mapping[str, Array] | None,
    device_name: str | None,
    timeout: int,
    wants_outputs: bool,
) -> tuple[DeviceRun, list[Array]]:
    """The time and, if they are wanted, the outputs. The device and runtime are settled before any upload."""
    chosen = info.graph(graph)
    if inputs is not None and (refused := [port for port in chosen.inputs if not can_upload(port)]):
        raise QnnconvError(
            f"AI Hub takes no values for the input {refused[0]}. `hub profile` without --inputs times it"
        )
    with _client() as client:
        device = _choose_device(client.get_devices(attributes="framework:qnn"), info, device_name)
        runtime = _choose_runtime(client.get_frameworks(), info.sdk_version)
        flags = ["--qairt_version", runtime]
        if len(info.graphs) > 1:
            flags += ["--qnn_options", f"context_enable_graphs={chosen.name}"]
        samples = None if inputs is None else {name: [array] for name, array in inputs.items()}
        model = _upload(client, Path(binary))
        job = client.submit_inference_job(model, device, samples, options=shlex.join(flags), profile=True)
        try:
            status = job.wait(timeout)
        except TimeoutError:
            raise QnnconvError(f"the job is not done after {timeout} s. It goes on at {job.url}") from None
        if not status.success:
            raise QnnconvError(f"the job failed on {device.name}: {status.message}. See {job.url}")
        microseconds = job.download_profile().get("execution_summary", {}).get("estimated_inference_time")
        if not microseconds:
            raise QnnconvError(f"the job gave no time. See {job.url}")
        outputs = _in_order(job.download_output_data() or {}, chosen.outputs) if wants_outputs else []
        return DeviceRun(device.name, runtime, job.url, microseconds), outputs


@contextlib.contextmanager
def _client() -> Iterator[Any]:
    """Any error becomes ours, without the token, which a server's reply or a parser's complaint may quote."""
    try:
        import qai_hub
    except ImportError:
        raise QnnconvError("AI Hub needs the `hub` extra. In a checkout, run: pip install '.[hub]'") from None
    client = qai_hub.Client()
    try:
        token = client.config.api_token
    except Exception:
        token = ""
    if not token or not token.isprintable():
        raise QnnconvError(
            "AI Hub's settings (~/.qai_hub/client.ini, or the file in QAIHUB_CLIENT_INI) are missing or damaged. "
            "Run: qai-hub configure --api_token TOKEN"
        )
    client.set_verbose(False)
    try:
        yield client
    except Exception as error:
        text = str(error) or type(error).__name__
        if not isinstance(error, QnnconvError) and (cause := error.__cause__ or error.__context__):
            # The client folds a reply into a box, which can cut a quoted token in two.
            text = str(cause) if token in str(cause) else text
    else:
        return
    raise QnnconvError(f"AI Hub: {text.replace(token, '<token>')}")


def _choose_device(devices: Sequence[Any], info: BinaryInfo, name: str | None) -> Any:
    if info.soc_model is None and name is None:
        raise QnnconvError("the binary does not say which SoC it is for. Choose a device with --device")
    fitting = [each for each in devices if info.soc_model is None or f"soc-model:{info.soc_model}" in each.attributes]
    soc = f"{' or '.join(info.soc_names) or 'SoC'} (model {info.soc_model})"
    if not fitting:
        raise QnnconvError(f"no device has the binary's {soc}. `qai-hub list-devices` lists them")
    named = [each for each in fitting if name is None or each.name.casefold() == name.casefold()]
    if not named:
        raise QnnconvError(f"{name!r} is none of the devices with {soc}: {sorted({each.name for each in fitting})}")
    # Chips with and without fp16 can share a number, and a proxy is another device that stands in for the one named.
    return min(named, key=lambda each: ("htp-supports-fp16:true" not in each.attributes, "Proxy" in each.name))


def _choose_runtime(frameworks: Sequence[Any], needed: str) -> str:
    """The oldest on offer that loads the binary."""
    offered = {
        _numbers(each.full_version or each.api_version): each.api_version for each in frameworks if each.name == "QAIRT"
    }
    if usable := [version for version in offered if version >= _numbers(needed)]:
        return offered[min(usable)]
    raise QnnconvError(
        f"the binary needs QNN {needed} or newer, but the service has {', '.join(offered.values()) or 'none'}, "
        "so nothing was uploaded. Convert again with an older SDK: use --sdk, or an older onnxruntime-qnn"
    )


def _numbers(version: str) -> tuple[int, ...]:
    return (*map(int, re.findall(r"\d+", version)), 0, 0)[:3]


def _upload(client: Any, binary: Path) -> Any:
    if binary.suffix == ".bin":  # which is how the client knows a context binary
        return client.upload_model(str(binary.absolute()))
    with scratch_folder() as folder:
        return client.upload_model(str(shutil.copyfile(binary, folder / f"{binary.name}.bin")))


def _in_order(data: Mapping[str, Sequence[Array]], ports: Sequence[Port]) -> list[Array]:
    """By name or, where the service has renamed the outputs, by place."""
    names = [port.name for port in ports]
    arrays = [data[name][0] for name in (names if set(names) == set(data) else data)]
    if [array.size for array in arrays] != [math.prod(port.shape) for port in ports]:
        got = ", ".join(str(Port(name, each[0].shape, each[0].dtype)) for name, each in data.items())
        raise QnnconvError(f"the outputs are {', '.join(map(str, ports))}, but the device gave {got or 'none'}")
    return arrays
