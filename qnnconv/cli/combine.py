"""The command that puts several graphs in one binary."""

import re
from pathlib import Path
from typing import Any

import click

import qnnconv
from qnnconv.cli import parameters
from qnnconv.cli.output import show, show_progress
from qnnconv.options import PRECISIONS
from qnnconv.sdk.chips import find_soc


class _Sections(click.Command):
    """Parses the arguments once for each --graph: those before the first, followed by the graph's own."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        sections: list[list[str]] = [[]]
        for argument in args:
            if argument.partition("=")[0] == "--graph":
                sections.append([])
            sections[-1].append(argument)
        shared, *own = sections
        rest = super().parse_args(ctx, args)
        ctx.obj = []
        for section in own or [[]]:
            inner = click.Context(self, ctx.parent, ctx.info_name)
            super().parse_args(inner, [*shared, *section])
            ctx.obj.append(inner.params)
        return rest


@click.command(cls=_Sections)
@click.option("-o", "--output", metavar="FILE.bin", help="The context binary to write.  [required]")
@parameters.soc
@click.option("--graph", metavar="NAME", help="Start a graph. The model and the options after it are its own.")
@click.argument("models", nargs=-1)
@parameters.signature_options
@click.option("--inputs", metavar="FILE.npz", help="Real inputs, for the range check.")
@parameters.input_range
@parameters.choice("--precision", "Bits of weights and activations.", list(PRECISIONS))
@parameters.calibration
@parameters.no_emulator
@parameters.check_options
@parameters.estimate
@parameters.sdk_options
@click.pass_obj
def combine(sections: list[dict[str, Any]], /, output: str, **options: Any) -> None:
    """Put several models, or several shapes of one, in one binary.

    \b
    qnnconv combine encoder.onnx decoder.onnx -o both.bin
    qnnconv combine model.onnx -o m.bin --graph one --dim batch=1 --graph eight --dim batch=8
    """
    from qnnconv.outputs.report.terminal import contents, estimate_offer, estimate_text, stand_in_text

    graphs = {}
    for section in sections:
        name, models = section["graph"], section["models"]
        if not (output and models):
            raise click.UsageError("give -o, and a model for each graph")
        own = {key: value for key, value in section.items() if key in qnnconv.Variant.__dataclass_fields__}
        for model in models if name is None else models[-1:]:
            chosen = re.sub(r"\W|^(?=\d)", "_", Path(model).stem, flags=re.ASCII) if name is None else name
            if chosen in graphs:
                raise click.UsageError(f"two graphs are named {chosen!r}. Name each with --graph NAME MODEL")
            graphs[chosen] = qnnconv.Variant(model, **own)
    if unused := set(options["models"]) - {variant.model for variant in graphs.values()}:
        raise click.UsageError(f"no graph is made from {min(unused)}. Put --graph NAME before it")
    shared = {key: options[key] for key in ("soc", "emulator", "verify", "min_snr", "estimate", "sdk", "verbose")}
    combined = qnnconv.combine(graphs, output, progress=show_progress, **shared)
    show(f"Wrote {output}", *contents(combined.info))
    soc = find_soc(shared["soc"], shared["sdk"]).name
    estimates = {name: each for name, each in (combined.estimates | combined.nearest_estimates).items() if each}
    show(*(f"Estimate for {name}: {estimate_text(each)}{stand_in_text(each, soc)}" for name, each in estimates.items()))
    if not estimates and (offer := estimate_offer(soc, combined.notes)):
        show(f"Estimate: {offer}")
    show(*(f"Note: {note}" for note in combined.notes))
