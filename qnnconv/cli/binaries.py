"""Commands that take a context binary."""

import json
from typing import Any

import click

import qnnconv
from qnnconv.cli.output import show
from qnnconv.cli.parameters import sdk_options


@click.command()
@click.argument("binary")
@click.option("--inputs", required=True, metavar="FILE.npz", help="An array for each input.")
@click.option("-o", "--output", required=True, metavar="FILE.npz", help="Where to write the outputs.")
@click.option("--graph", metavar="NAME", help="Which graph, if the binary has several.")
@sdk_options
def run(binary: str, inputs: str, output: str, **options: Any) -> None:
    """Run a context binary on the HTP (on x86, the emulator)."""
    from qnnconv.files.staging import StagedFiles
    from qnnconv.samples.arrays import Port, write_arrays

    with StagedFiles(lambda: [binary, inputs]) as staged, staged.add(output).open("wb") as file:
        results = qnnconv.run(binary, inputs, **options)
        write_arrays(file, results)
    show([f"Wrote {output}", *(f"  {Port(name, array.shape, array.dtype)}" for name, array in results.items())])


@click.command()
@click.argument("binary")
@click.option("--graph", metavar="NAME", help="Show only this graph.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
@click.option("--sdk", metavar="DIR", help="A QNN SDK to read it with.")
def inspect(binary: str, graph: str | None, as_json: bool, sdk: str | None) -> None:
    """Show any context binary's chip, SDK version, inputs and outputs."""
    from qnnconv.files.records import as_plain
    from qnnconv.outputs.report.terminal import contents

    info = qnnconv.inspect(binary, sdk=sdk)
    info = info if graph is None else info._replace(graphs=[info.graph(graph)])
    show([json.dumps(as_plain(info), indent=1)] if as_json else contents(info))
