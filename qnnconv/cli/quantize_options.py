"""The options for quantizing a float model."""

import click

from qnnconv.cli.parameters import group
from qnnconv.options import PRECISIONS

quantize_options = group(
    click.option(
        "--precision",
        type=click.Choice([*PRECISIONS, "auto"], case_sensitive=False),
        default="fp16",
        help="Bits of weights and activations. auto: the fastest mix that reaches --min-snr. Default: fp16.",
    ),
    click.option("--calibration", metavar="PATH", help="Real inputs: an .npz, a folder of them, or an input_list.txt."),
    click.option(
        "--calibration-method",
        type=click.Choice(["auto", "minmax", "percentile", "mse"], case_sensitive=False),
        default="auto",
        help="How 8-bit ranges are chosen. Default: whichever simulates best.",
    ),
    click.option("--encodings", metavar="FILE", help="Quantize by the scales in AIMET's JSON."),
    click.option("--save-encodings", metavar="FILE", help="Write the scales as AIMET's JSON."),
)
