"""Limits on a job's time and size, in themselves and against an earlier run."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

from qnnconv.errors import UsageError
from qnnconv.files import PathLike
from qnnconv.files.records import read_record
from qnnconv.jobs.manifest import Job
from qnnconv.outputs.report import HEADER, Figures
from qnnconv.outputs.result import Result


@dataclass
class _EarlierJob:
    name: str
    status: str
    result: Figures | None


@dataclass
class _EarlierRun:
    jobs: list[_EarlierJob]


def read_baselines(paths: Iterable[PathLike]) -> dict[str, Figures]:
    """Each job that passed in those runs."""
    found: dict[str, Figures] = {}
    for path in paths:
        complaint = UsageError(f"{path} is not a report.json that `qnnconv batch` wrote")
        run = read_record(path, _EarlierRun, HEADER, complaint)
        found |= {job.name: job.result for job in run.jobs if job.status == "passed" and job.result}
    return found


def change_percent(now: Result, earlier: Figures) -> dict[str, float]:
    pairs = {"size": (now.size_bytes, earlier.size_bytes)}
    if now.estimate and earlier.estimate:
        pairs = {"estimated cycles": (now.estimate.cycles, earlier.estimate.cycles)} | pairs
    return {name: (new - old) * 100 / old for name, (new, old) in pairs.items() if old}


def broken_gates(job: Job, result: Result, changes: Mapping[str, float]) -> Iterator[str]:
    if job.max_time_ms is not None:
        if result.estimate is None:
            yield "max_time_ms is set, but the SDK gave no estimate"
        elif (ms := result.estimate.microseconds / 1000) > job.max_time_ms:
            yield f"the estimated time is {ms:g} ms, above max_time_ms = {job.max_time_ms:g}"
    if job.max_size_mb is not None and (mb := result.size_bytes / 1e6) > job.max_size_mb:
        yield f"the size is {mb:g} MB, above max_size_mb = {job.max_size_mb:g}"
    for name, change in changes.items():
        if (limit := job.max_regression_percent) is not None and change > limit:
            yield f"{name} grew by {change:.3g}% since the baseline, above max_regression_percent = {limit:g}"
