"""Commands that run a binary on a real device."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import click

from qnnconv.cli import parameters
from qnnconv.cli.output import show, show_progress
from qnnconv.options import Options

if TYPE_CHECKING:
    from qnnconv.hub.service import DeviceRun

_job_options = parameters.group(
    click.option("--device", metavar="NAME", help="A device from `qai-hub list-devices`. Default: one with the SoC."),
    click.option("--estimate", metavar="FILE.json", help="The conversion's --report, to show its estimate as well."),
    click.option("--timeout", type=click.IntRange(1), default=1800, metavar="SECONDS", help="Default: 1800."),
    parameters.sdk,
)


@click.group()
def hub() -> None:
    """Upload a binary to Qualcomm AI Hub, and run it on a real device."""


@hub.command()
@click.argument("binary")
@parameters.graph
@click.option("--inputs", metavar="FILE.npz", help="Inputs to upload, as `run` takes them. Default: arbitrary ones.")
@_job_options
def profile(binary: str, estimate: str | None, **options: Any) -> None:
    """Measure a binary's time on a device."""
    import qnnconv.hub

    _show_run(lambda: qnnconv.hub.profile(binary, **options), estimate)


@hub.command()
@click.argument("binary")
@click.argument("model")
@parameters.graph
@parameters.signature_options
@parameters.choice("--io-layout", "As in the conversion.")
@click.option("--inputs", metavar="FILE.npz", help="The inputs to upload. Default: made-up ones.")
@parameters.min_snr
@_job_options
def verify(binary: str, model: str, estimate: str | None, **options: Any) -> None:
    """Compare a device's outputs with ONNX Runtime's. The model is not uploaded."""
    import qnnconv.hub

    job = {name: options.pop(name) for name in ("device", "graph", "timeout")}
    _show_run(lambda: qnnconv.hub.verify(binary, model, Options(**options), **job), estimate)


def _show_run(start: Callable[[], "DeviceRun"], report: str | None) -> None:
    from qnnconv.outputs.report import read_estimate
    from qnnconv.outputs.report.terminal import estimate_text, row

    estimate = read_estimate(report) if report else None  # first, so that a wrong file costs no upload
    show_progress("Running on AI Hub")
    run = start()
    show(f"Ran on {run.device}, with QNN {run.runtime}: {run.url}")
    show(row("Measured", f"{run.microseconds / 1000:.3f} ms"))
    if estimate:
        show(row("Estimate", f"{estimate_text(estimate)}, for {estimate.soc}"))
    for output in run.outputs:
        show(row("SNR", f"{output.name!r} {output.snr_db} dB{'' if output.passed else ', which is too low'}"))
        show(row("", f"begins {output.on_device} on the device"))
        show(row("", f"begins {output.on_cpu} in ONNX Runtime"))
    raise SystemExit(not all(output.passed for output in run.outputs))
