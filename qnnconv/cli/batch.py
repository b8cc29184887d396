"""The command for CI."""

from typing import Any

import click

from qnnconv.cli import parameters
from qnnconv.cli.output import show


def _parse_shard(_context: click.Context, _parameter: click.Parameter, text: str) -> tuple[int, int]:
    index, _, count = text.partition("/")
    if not (index.isdecimal() and count.isdecimal()):
        raise click.BadParameter(f"{text!r} is not like 2/8")
    return int(index), int(count)


@click.command()
@click.argument("manifest")
@click.option("-o", "--output", required=True, metavar="DIR", help="Where the binaries and summaries go.")
@click.option("--junit", metavar="FILE", help="Also write JUnit XML.")
@click.option("--baseline", "baselines", multiple=True, metavar="FILE", help="An earlier report.json. Repeatable.")
@click.option("--shard", default="1/1", callback=_parse_shard, metavar="2/8", help="Run this share of the jobs.")
@click.option("-j", "--jobs", type=click.IntRange(1), metavar="N", help="How many at once. Default: one a core.")
@click.option("--memory-mb", type=click.IntRange(1), metavar="MB", help="For all jobs. Default: 80% of what is free.")
@click.option("--scheduler", metavar="ADDRESS", help="Run the jobs on this Dask cluster.")
@parameters.no_cache
def batch(**options: Any) -> None:
    """Convert every job of a manifest, and check its gates."""
    from qnnconv.jobs import running, summaries

    outcomes = running.batch(progress=lambda outcome: show(*summaries.as_lines(outcome)), **options)
    show(summaries.verdict(outcomes))
    raise SystemExit(any(outcome.status != "passed" for outcome in outcomes))
