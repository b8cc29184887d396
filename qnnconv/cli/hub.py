"""Commands that run a binary on a real device."""

from typing import Any

import click

from qnnconv.cli.output import show, show_progress
from qnnconv.cli.parameters import choice, group, signature_options

_job_options = group(
    click.option("--device", metavar="NAME", help="A device from `qai-hub list-devices`. Default: one with the SoC."),
    click.option("--estimate", metavar="FILE.json", help="The conversion's --report, to show its estimate as well."),
    click.option("--timeout", type=click.IntRange(1), default=1800, metavar="SECONDS", help="Default: 1800."),
    click.option("--sdk", metavar="DIR", help="A QNN SDK to read the binary with."),
)


@click.group()
def hub() -> None:
    """Upload a binary to Qualcomm AI Hub, and run it on a real device."""


@hub.command()
@click.argument("binary")
@click.option("--graph", metavar="NAME", help="Which graph, if the binary has several.")
@_job_options
def profile(binary: str, estimate: str | None, **options: Any) -> None:
    """Measure a binary's time on a device."""
    import qnnconv.hub
    from qnnconv.outputs.report import read_estimate
    from qnnconv.outputs.report.terminal import measured

    predicted = read_estimate(estimate) if estimate else None
    show_progress("Running on AI Hub")
    show(measured(qnnconv.hub.profile(binary, **options), predicted))


@hub.command()
@click.argument("binary")
@click.argument("model")
@signature_options
@choice("--io-layout", ["model", "nhwc"], "As in the conversion.")
@click.option("--inputs", metavar="FILE.npz", help="The inputs to upload. Default: made-up ones.")
@click.option("--min-snr", type=float, metavar="DB", help="Fail if an output's SNR is below this. Default: 30.")
@_job_options
def verify(binary: str, model: str, estimate: str | None, device: str | None, timeout: int, **options: Any) -> None:
    """Compare a device's outputs with ONNX Runtime's. The model is not uploaded."""
    import qnnconv.hub
    from qnnconv.options import Options
    from qnnconv.outputs.report import read_estimate
    from qnnconv.outputs.report.terminal import measured

    predicted = read_estimate(estimate) if estimate else None
    show_progress("Running on AI Hub")
    measurement = qnnconv.hub.verify(binary, model, Options(**options), device=device, timeout=timeout)
    show(measured(measurement, predicted))
    raise SystemExit(not all(output.passed for output in measurement.outputs))
