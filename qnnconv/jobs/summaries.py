"""What became of each job, as JSON, JUnit XML, Markdown and lines for a terminal."""

import re
import textwrap
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal
from xml.etree import ElementTree

from qnnconv.files import records
from qnnconv.files.text import printable
from qnnconv.outputs.report import HEADER
from qnnconv.outputs.report.terminal import size_text, summary
from qnnconv.outputs.result import Result

if TYPE_CHECKING:
    from qnnconv.hub.service import DeviceRun

_COLUMNS = ("Estimate", "Size", "Least SNR", "Since baseline", "On device")


@dataclass
class Outcome:
    name: str
    status: Literal["passed", "failed", "error"] = "passed"  # an error is a crash or a time-out
    problems: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    seconds: float = 0.0
    result: Result | None = None
    change_percent: dict[str, float] = field(default_factory=dict)  # in cycles and size, since the baseline
    device: "DeviceRun | None" = None


def as_json(outcomes: Sequence[Outcome]) -> str:
    return records.as_json({"jobs": outcomes}, HEADER)


def as_junit(outcomes: Sequence[Outcome]) -> str:
    count = Counter(outcome.status for outcome in outcomes)
    totals = {"tests": str(len(outcomes)), "failures": str(count["failed"]), "errors": str(count["error"])}
    root = ElementTree.Element("testsuites", totals)
    seconds = sum(outcome.seconds for outcome in outcomes)
    suite = ElementTree.SubElement(root, "testsuite", totals, name="qnnconv", time=f"{seconds:.3f}")
    for outcome in outcomes:
        attributes = {"classname": "qnnconv", "name": printable(outcome.name), "time": f"{outcome.seconds:.3f}"}
        case = ElementTree.SubElement(suite, "testcase", attributes)
        if text := printable("\n".join(outcome.problems)):  # XML has no way to hold control characters
            tag = "failure" if outcome.status == "failed" else "error"
            ElementTree.SubElement(case, tag, message=textwrap.shorten(text, 300)).text = text
        elif outcome.result:
            ElementTree.SubElement(case, "system-out").text = printable("\n".join(summary(outcome.result)))
    ElementTree.indent(root)
    return ElementTree.tostring(root, "utf-8", xml_declaration=True).decode() + "\n"


def as_markdown(outcomes: Sequence[Outcome]) -> str:
    figures = [_figures(outcome) for outcome in outcomes]
    columns = [column for column in _COLUMNS if any(column in row for row in figures)]
    rows = [["Job", "Status", *columns], ["---", "---", *["--:"] * len(columns)]]
    for outcome, row in zip(outcomes, figures):
        status = "passed" if outcome.status == "passed" else f"**{outcome.status}**"
        rows.append([_code(outcome.name), status, *(row.get(column, "") for column in columns)])
    lines = [f"### qnnconv: {verdict(outcomes)}", "", *(f"| {' | '.join(row)} |" for row in rows)]
    for outcome in outcomes:
        if remarks := printable("\n".join(outcome.problems + outcome.notes)):
            lines += ["", f"{_code(outcome.name)}:", "", *(f"    {line}" for line in remarks.split("\n"))]
    return "\n".join(lines) + "\n"


def verdict(outcomes: Sequence[Outcome]) -> str:
    return f"{sum(outcome.status == 'passed' for outcome in outcomes)} of {len(outcomes)} jobs passed"


def as_lines(outcome: Outcome) -> Iterator[str]:
    details = [f"{column[0].lower() + column[1:]} {text}" for column, text in _figures(outcome).items()]
    details.append("from the cache" if outcome.result and outcome.result.cached else f"took {outcome.seconds:.1f} s")
    yield f"{outcome.status.upper():7}{outcome.name}: {', '.join(details)}"
    yield from (f"       {line}" for remark in outcome.problems + outcome.notes for line in remark.split("\n"))


def _figures(outcome: Outcome) -> dict[str, str]:
    if (result := outcome.result) is None:
        return {}
    estimate = result.estimate or result.nearest_estimate
    uncosted = f" + {count} uncosted ops" if (count := estimate and estimate.uncosted_ops) else ""
    stand_in = f" (on {estimate.soc}, the nearest chip)" if estimate and not result.estimate else ""
    texts = (
        estimate and f"{estimate.microseconds / 1000:.3f} ms{uncosted}{stand_in}",
        size_text(result.size_bytes),
        result.snr_db and f"{min(result.snr_db.values())} dB",
        ", ".join(f"{name} {change:+.1f}%" for name, change in outcome.change_percent.items()),
        outcome.device and f"{outcome.device.microseconds / 1000:.3f} ms",
    )
    return {column: str(text) for column, text in zip(_COLUMNS, texts) if text}


def _code(text: str) -> str:
    """A code span, in which no markup, link or mention is live. A job's name has no `|`, which would end the cell."""
    fence = "`" * (max(map(len, re.findall("`+", text)), default=0) + 1)
    return f"{fence} {printable(text)} {fence}" if "`" in text else f"`{printable(text)}`"
