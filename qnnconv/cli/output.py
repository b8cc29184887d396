"""Printing."""

import click

from qnnconv.files.text import printable


def show(*lines: str) -> None:
    for line in lines:
        click.echo(printable(line))


def show_progress(stage: str) -> None:
    click.echo(f"{printable(stage)}...", err=True)
