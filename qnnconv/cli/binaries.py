"""Commands that take a context binary."""

import dataclasses
from pathlib import Path
from typing import Any

import click

import qnnconv
from qnnconv.cli import parameters
from qnnconv.cli.output import show


@click.command()
@click.argument("binary")
@click.option("--inputs", required=True, metavar="PATH", help="The inputs: .npz, .npy, folder or input_list.txt.")
@click.option("-o", "--output", required=True, metavar="FILE.npz", help="Where to write the outputs.")
@parameters.graph
@click.option("--no-range-check", "range_check", flag_value=False, default=True, help="Take inputs beyond fp16 too.")
@parameters.sdk_options
def run(binary: str, inputs: str, output: str, **options: Any) -> None:
    """Run a context binary on the HTP (on x86, the emulator)."""
    from qnnconv.files.staging import StagedFiles
    from qnnconv.outputs.sources import data_files
    from qnnconv.samples.arrays import Port, write_arrays

    with (
        StagedFiles(lambda: [binary, *data_files("inputs", Path(inputs))]) as staged,
        staged.add(output).open("wb") as file,
    ):
        results = qnnconv.run(binary, inputs, **options)
        write_arrays(file, results)
    show(f"Wrote {output}", *(f"  {Port(name, array.shape, array.dtype)}" for name, array in results.items()))


@click.command()
@click.argument("binary")
@click.option("--graph", metavar="NAME", help="Show only this graph.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
@parameters.sdk
def inspect(binary: str, graph: str | None, as_json: bool, sdk: str | None) -> None:
    """Show any context binary's chip, SDK version, inputs and outputs."""
    from qnnconv.files import records
    from qnnconv.outputs.report.terminal import contents

    info = qnnconv.inspect(binary, sdk=sdk)
    info = info if graph is None else dataclasses.replace(info, graphs=[info.graph(graph)])
    lines = records.as_json(info, {}).splitlines() if as_json else contents(info)
    show(*lines)
