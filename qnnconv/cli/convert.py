"""Commands that take an ONNX model."""

from typing import Any

import click

import qnnconv
from qnnconv.cli import parameters
from qnnconv.cli.output import show, show_progress


@click.command()
@click.option("-o", "--output", required=True, metavar="FILE", help="A context binary (.bin), EPContext .onnx or .dlc.")
@parameters.model_options
@parameters.io_options
@click.option("--cpu-fallback", is_flag=True, help="With -o FILE.onnx: leave on the CPU what cannot go to the HTP.")
@click.option("--cpu-nodes", metavar="PATTERN", multiple=True, help="Keep nodes of this name or op there. Repeatable.")
@parameters.switch_off("embed", "Put the binary beside FILE.onnx, not in it.")
@click.option("--share-scratch", is_flag=True, help="Give the parts of FILE.onnx one scratch buffer. Devices only.")
@click.option("--tune", is_flag=True, help="Search for a faster binary, and save the choices beside the output.")
@click.option("--tune-seconds", type=click.FloatRange(0), default=120, metavar="N", help="For how long. Default: 120.")
@parameters.tuning
@parameters.check_options
@parameters.estimate
@click.option("--report", metavar="FILE", help="Also write a report, as .json or .html.")
@click.option("--dump-graph", metavar="FILE.onnx", help="Also write the QNN graph, as a file that Netron opens.")
@parameters.no_cache
@parameters.sdk_options
def convert(model: str, **options: Any) -> None:
    """Convert an ONNX model to a context binary."""
    result = qnnconv.convert(model, progress=show_progress, **options)
    from qnnconv.outputs.report.terminal import summary

    show(*summary(result))


@click.command()
@parameters.model_options
def check(model: str, **options: Any) -> None:
    """List every obstacle to a conversion, without compiling."""
    obstacles = qnnconv.check(model, **options)
    show(*map(str, obstacles), f"Obstacles: {len(obstacles) or 'none'}")
    raise SystemExit(bool(obstacles))
