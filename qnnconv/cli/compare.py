"""The command that finds where a conversion loses accuracy."""

from collections.abc import Iterator
from typing import Any

import click

import qnnconv
from qnnconv.checking.layer_table import Layer, Layers
from qnnconv.cli import parameters
from qnnconv.cli.output import show, show_progress


@click.command()
@parameters.model_options
@click.option("--min-snr", type=float, metavar="DB", help="Below this, accuracy counts as lost. Default: 30.")
@parameters.tuning
@parameters.sdk_options
def compare(model: str, **options: Any) -> None:
    """Compare the emulator with ONNX Runtime, layer by layer."""
    layers = qnnconv.compare(model, progress=show_progress, **options)
    show(*_lines(layers))
    raise SystemExit(not layers.passed)


def _lines(layers: Layers) -> Iterator[str]:
    first = layers.first_loss
    width = max((len(row.op) for row in layers.rows), default=0)
    yield f"{'SNR, dB':>8} {'Largest':>9}  {'Op':{width}}  Tensor"
    for row in layers.rows:
        marks = " (output)" * row.is_output + " <-- first loss" * (row is first)
        yield f"{_decibels(row.snr_db):>8} {row.peak:9.3g}  {row.op:{width}}  {row.name!r}{marks}"
    yield ""
    if layers.made_up:
        yield "The inputs were made up. Give real ones with --inputs."
    if layers.miscompiled:
        yield f"The SDK miscompiles node {layers.miscompiled!r}. A conversion repairs that, unless it has --no-verify."
    if first is None:
        yield f"No layer is below {layers.min_snr:g} dB."
        return
    yield f"Accuracy first falls below {layers.min_snr:g} dB at {_place(first)}."
    if layers.passed:
        yield f"The outputs recover, and are all at {layers.min_snr:g} dB or above."


def _place(row: Layer) -> str:
    return f"node {row.node!r} ({row.op}): its inputs are at {_decibels(row.input_snr_db)}, its result at {row.snr_db}"


def _decibels(ratio: float) -> str:
    from qnnconv.samples.snr import EXACT

    return "exact" if ratio == EXACT else f"{ratio:.1f}"
