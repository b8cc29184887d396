"""A conversion's result as a file: JSON for programs, or HTML for people."""

from dataclasses import dataclass
from pathlib import Path

from qnnconv.errors import UsageError
from qnnconv.files import PathLike
from qnnconv.files.records import as_json, read_record
from qnnconv.options import Options
from qnnconv.outputs.result import Result
from qnnconv.profiling.table import Profile
from qnnconv.sdk.compiler import Estimate

HEADER = {"format": 1}  # of a conversion's report, and of a batch's, which holds those


@dataclass
class Figures:
    """The fields of a stored result that are read again."""

    soc: str
    size_bytes: int
    estimate: Estimate | None
    nearest_estimate: Estimate | None = None


def read_estimate(path: PathLike) -> Estimate:
    report = read_record(path, Figures, HEADER, UsageError(f"{path} is not a JSON file that --report wrote"))
    if estimate := report.estimate or report.nearest_estimate:
        return estimate
    raise UsageError(f"{path} has no estimate, as {report.soc} has no estimator. Convert with --estimate")


def write_report(result: Result, options: Options, draft: Path) -> None:
    """The report is the same whether or not the result came from the cache."""
    from qnnconv.outputs.report.page import as_html

    fields = {name: value for name, value in vars(result).items() if name != "cached"}
    draft.write_text(as_html(result) if options.reports_html else as_json(fields, HEADER), encoding="utf-8")


def write_profile(profile: Profile, model_name: str, options: Options, draft: Path) -> None:
    from qnnconv.outputs.report.page import profile_as_html

    text = profile_as_html(profile, model_name) if options.reports_html else as_json(profile, HEADER)
    draft.write_text(text, encoding="utf-8")
