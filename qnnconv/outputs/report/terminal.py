"""Results as lines for a terminal."""

from collections.abc import Iterator, Sequence

from qnnconv.outputs.result import Measurement, Result
from qnnconv.samples.arrays import Port
from qnnconv.sdk.compiler import Estimate
from qnnconv.sdk.runtime import BinaryInfo

MAX_PORTS_SHOWN = 12


def summary(result: Result) -> Iterator[str]:
    yield f"Wrote {result.output} ({size_text(result.size_bytes)}{', from the cache' if result.cached else ''})"
    yield _row("SoC", result.soc)
    yield _row("Runtime", f"the device needs QNN {result.sdk_version} or newer")
    yield from _ports("Input", result.inputs, MAX_PORTS_SHOWN)
    yield from _ports("Output", result.outputs, MAX_PORTS_SHOWN)
    if estimate := result.estimate:
        yield _row("Estimate", estimate_text(estimate))
    yield from (_row("SNR", f"{name!r} {ratio} dB") for name, ratio in result.snr_db.items())
    yield from (_row("Note", note) for note in result.notes)


def contents(info: BinaryInfo) -> Iterator[str]:
    yield _row("Size", size_text(info.size_bytes))
    yield _row("SoC", f"{' or '.join(info.soc_names) or 'unknown'} (model {info.soc_model})")
    yield _row("Runtime", f"the device needs QNN {info.sdk_version} or newer")
    for graph in info.graphs:
        yield f"Graph {graph.name!r}"
        yield from _ports("Input", graph.inputs, len(graph.inputs))
        yield from _ports("Output", graph.outputs, len(graph.outputs))


def measured(measurement: Measurement, estimate: Estimate | None) -> Iterator[str]:
    yield f"Ran on {measurement.device}, with QNN {measurement.runtime}: {measurement.url}"
    yield _row("Measured", f"{measurement.microseconds / 1000:.3f} ms")
    if estimate:
        yield _row("Estimate", f"{estimate_text(estimate)}, for {estimate.soc}")
    for output in measurement.outputs:
        yield _row("SNR", f"{output.name!r} {output.snr_db} dB{'' if output.passed else ', which is too low'}")
        yield _row("", f"begins {output.on_device} on the device")
        yield _row("", f"begins {output.on_cpu} in ONNX Runtime")


def estimate_text(estimate: Estimate) -> str:
    uncosted = f", leaving out {estimate.uncosted_ops} ops with no known cost" if estimate.uncosted_ops else ""
    return f"{estimate.microseconds / 1000:.3f} ms, {estimate.cycles:,} cycles{uncosted}"


def size_text(size: int) -> str:
    return f"{size / 1e6:,.1f} MB" if size >= 1e6 else f"{size / 1e3:.0f} kB"


def _row(label: str, text: str) -> str:
    return f"  {label:9}{text}"


def _ports(label: str, ports: Sequence[Port], most: int) -> Iterator[str]:
    for port in ports[:most]:
        yield _row(label, str(port) + (f", scale {port.scale:.6g}, offset {port.offset}" if port.scale else ""))
    if len(ports) > most:
        yield _row(label, f"and {len(ports) - most} more")
