"""Limits on a job's time and size, in themselves and against an earlier run."""

import json
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from qnnconv.errors import UsageError
from qnnconv.files import PathLike
from qnnconv.files.records import as_plain
from qnnconv.jobs.manifest import Job
from qnnconv.jobs.summaries import FORMAT
from qnnconv.outputs.result import Result

Figures = Mapping[str, float]


def read_baselines(paths: Iterable[PathLike]) -> dict[str, Figures]:
    """Each job that passed in those runs."""
    found: dict[str, Figures] = {}
    for path in paths:
        try:
            report = json.loads(Path(path).read_text(encoding="utf-8-sig"))
            if report["format"] != FORMAT:
                raise UsageError(f"{path} has format {report['format']!r}, but this qnnconv reads format {FORMAT}")
            found |= {job["name"]: _figures(job["result"]) for job in report["jobs"] if job["status"] == "passed"}
        except (ValueError, LookupError, TypeError, RecursionError) as error:
            raise UsageError(f"{path} is not a report.json that `qnnconv batch` wrote ({error!r})") from None
    return found


def _figures(result: Mapping[str, Any]) -> Figures:
    cycles = {"estimated cycles": float(result["estimate"]["cycles"])} if result["estimate"] else {}
    return cycles | {"size": float(result["size_bytes"])}


def change_percent(result: Result, earlier: Figures) -> dict[str, float]:
    now = _figures(as_plain(result))
    return {name: (value - earlier[name]) * 100 / earlier[name] for name, value in now.items() if earlier.get(name)}


def broken_gates(job: Job, result: Result, changes: Figures) -> Iterator[str]:
    if job.max_time_ms is not None:
        if result.estimate is None:
            yield "max_time_ms is set, but the SDK gave no estimate"
        elif (ms := result.estimate.microseconds / 1000) > job.max_time_ms:
            yield f"the estimated time is {ms:g} ms, above max_time_ms = {job.max_time_ms:g}"
    if job.max_size_mb is not None and (mb := result.size_bytes / 1e6) > job.max_size_mb:
        yield f"the size is {mb:g} MB, above max_size_mb = {job.max_size_mb:g}"
    for name, change in changes.items():
        if (most := job.max_regression_percent) is not None and change > most:
            yield f"{name} grew by {change:.3g}% since the baseline, above max_regression_percent = {most:g}"
