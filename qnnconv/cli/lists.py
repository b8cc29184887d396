"""Commands that list what is supported."""

import click

import qnnconv
from qnnconv.cli.output import show


@click.command()
def socs() -> None:
    """List the chips."""
    show(f"{'Chip':10}{'Model':7}{'Arch':6}{'fp16':6}{'Estimator':11}Also known as")
    for soc in qnnconv.socs():
        fp16, estimator = ("yes" if has else "no" for has in (soc.fp16, soc.has_estimator))
        show(f"{soc.name:10}{soc.model:<7}v{soc.arch:<5}{fp16:6}{estimator:11}{', '.join(soc.aliases)}".rstrip())


@click.command()
def ops() -> None:
    """List the ONNX ops and their limits."""
    show(*(f"{name:44}{limits}".rstrip() for name, limits in qnnconv.ops().items()))
