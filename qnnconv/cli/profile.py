"""The command that finds where a binary's cycles go."""

from typing import Any

import click

import qnnconv
from qnnconv.cli import parameters
from qnnconv.cli.output import show, show_progress


@click.command()
@parameters.model_options
@parameters.io_options
@click.option("--min-snr", type=float, metavar="DB", help="As for a conversion, whose graph may depend on it.")
@parameters.tuning
@click.option("--rows", type=click.IntRange(0), default=20, metavar="N", help="Layers to list; 0 for all. Default: 20.")
@click.option("--report", metavar="FILE", help="Also write every layer, as .json or .html.")
@parameters.sdk_options
def profile(model: str, rows: int, **options: Any) -> None:
    """List the layers that take the most estimated cycles."""
    found = qnnconv.profile(model, progress=show_progress, **options)
    from qnnconv.outputs.report.terminal import profile_lines

    show(*profile_lines(found, rows or len(found.layers)))
