"""Commands for language models."""

import sys
from typing import Any

import click

import qnnconv
from qnnconv.cli import parameters
from qnnconv.cli.output import show, show_progress
from qnnconv.files.text import printable
from qnnconv.llm import options as defaults


@click.command()
@click.argument("model")
@click.option("-o", "--output", required=True, metavar="DIR", help="The bundle to write.")
@parameters.soc
@click.option("--context", type=int, help=f"Tokens of prompt and answer. Default: {defaults.DEFAULT_CONTEXT}.")
@click.option("--chunk", type=int, help=f"Tokens in each run of prefill. Default: {defaults.DEFAULT_CHUNK}.")
@parameters.choice("--precision", "Bits of weights and activations.", defaults.BUNDLE_PRECISIONS)
@click.option("--calibration", metavar="FILE.txt", help="Text like the prompts. w8a16 and w4a16 need it.")
@click.option(
    "--calibration-tokens", default=defaults.DEFAULT_CALIBRATION_TOKENS, show_default=True, help="How much to read."
)
@click.option(
    "--part-mb", type=float, default=defaults.DEFAULT_PART_MB, show_default=True, help="Weights in one binary."
)
@click.option("--tokenizer", metavar="PATH", help="A tokenizer.json, if none is beside the model.")
@parameters.no_emulator
@parameters.check_options
@parameters.estimate
@parameters.sdk_options
def llm(model: str, output: str, **options: Any) -> None:
    """Convert a decoder with a KV cache to a bundle for `generate`."""
    manifest = qnnconv.convert_llm(model, output, progress=show_progress, **options)
    from qnnconv.llm.ports import DECODE, PREFILL
    from qnnconv.outputs.report.terminal import estimate_offer, size_text, stand_in_text

    show(f"Wrote {output} for {manifest.soc}: {manifest.precision}, context {manifest.context}, chunk {manifest.chunk}")
    show(*(f"  {part.file}: {len(part.layers)} layers, {size_text(part.size_bytes)}" for part in manifest.parts))
    show(f"  The device needs QNN {manifest.sdk_version} or later")
    for graph, tokens in ((PREFILL, manifest.chunk), (DECODE, 1)):
        found = (part.estimates[graph] or part.nearest_estimates.get(graph) for part in manifest.parts)
        if len(estimates := [each for each in found if each]) == len(manifest.parts):
            speed = tokens * 1e6 / max(sum(each.microseconds for each in estimates), 1)
            figures = f"{speed:,.0f} tokens/s, {sum(each.uncosted_ops for each in estimates)} ops not costed"
            show(f"  Qualcomm's estimate for {graph}: {figures}{stand_in_text(estimates[0], manifest.soc)}")
        elif graph == DECODE and (offer := estimate_offer(manifest.soc, manifest.notes)):
            show(f"  Qualcomm's estimate: {offer}")
    show(*(f"  Note: {note}" for note in manifest.notes))


@click.command()
@click.argument("bundle")
@click.option("--prompt", required=True, metavar="TEXT", help="The text to continue.")
@click.option("--max-tokens", default=128, show_default=True, help="The most tokens to add.")
@click.option("--chat", is_flag=True, help="Send the prompt as a user's message, in the model's template.")
@click.option("--temperature", type=float, help="Sample at this temperature. Default: greedy.")
@click.option("--top-k", type=int, help="Sample from so many of the likeliest tokens.")
@click.option("--top-p", type=float, help="Sample from the likeliest tokens that add up to this probability.")
@click.option("--seed", type=int, help="Make sampling repeatable.")
@parameters.choice("--decode", "Where the tokens after the first are computed.", ["htp", "cpu"])
@click.option("--cpu-model", metavar="PATH", help="The ONNX model for --decode cpu, if it has moved.")
@parameters.sdk_options
def generate(bundle: str, decode: Any, cpu_model: str | None, sdk: str | None, verbose: int, **request: Any) -> None:
    """Stream text from a bundle on the HTP (on x86, the emulator)."""
    on_terminal = sys.stdout.isatty()
    with qnnconv.Generator(bundle, decode=decode, cpu_model=cpu_model, sdk=sdk, verbose=verbose) as generator:
        for piece in generator.stream(**request):
            click.echo("\t".join(map(printable, piece.split("\t"))) if on_terminal else piece, nl=False, color=True)
        click.echo()
        if generator.is_full:
            click.echo(f"The context of {generator.manifest.context} tokens is full", err=True)
