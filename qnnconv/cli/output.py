"""Printing."""

from collections.abc import Iterable

import click


def printable(text: str) -> str:
    """Names from a model may hold terminal escapes, which must show as text."""
    return "".join(char if char.isprintable() or char == "\n" else ascii(char)[1:-1] for char in text)


def show(lines: Iterable[str]) -> None:
    for line in lines:
        click.echo(printable(line))


def show_progress(stage: str) -> None:
    click.echo(f"{printable(stage)}...", err=True)
