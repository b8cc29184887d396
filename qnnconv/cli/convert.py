"""Commands that take an ONNX model."""

from typing import Any

import click

import qnnconv
from qnnconv.cli.output import show, show_progress
from qnnconv.cli.parameters import model_options, sdk_options
from qnnconv.cli.quantize_options import quantize_options


@click.command()
@click.option(
    "-o",
    "--output",
    required=True,
    metavar="FILE",
    help="A context binary (.bin), an EPContext model (.onnx) or a .dlc.",
)
@model_options
@quantize_options
@click.option("--verify", is_flag=True, help="Run the binary on the emulator against ONNX Runtime's CPU values.")
@click.option("--min-snr", type=float, metavar="DB", help="Fail if an output's SNR is below this. Default: 30.")
@click.option("--report", metavar="FILE", help="Also write a report, as .json or .html.")
@click.option("--no-cache", "cache", flag_value=False, default=True, help="Neither read nor write the cache.")
@sdk_options
def convert(model: str, **options: Any) -> None:
    """Convert an ONNX model to a context binary."""
    result = qnnconv.convert(model, progress=show_progress, **options)
    from qnnconv.report.terminal import summary

    show(summary(result))


@click.command()
@model_options
@quantize_options
def check(model: str, **options: Any) -> None:
    """List every obstacle to a conversion, without compiling."""
    obstacles = qnnconv.check(model, **options)
    show([*map(str, obstacles), f"Obstacles: {len(obstacles) or 'none'}"])
    raise SystemExit(bool(obstacles))
