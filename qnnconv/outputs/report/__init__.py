"""Views of a conversion's result."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

from qnnconv.errors import UsageError
from qnnconv.files import PathLike
from qnnconv.files.records import as_plain
from qnnconv.options import Options

if TYPE_CHECKING:
    from qnnconv.outputs.result import Result
    from qnnconv.sdk.compiler import Estimate

FORMAT = 1


def _is_page(path: PathLike) -> bool:
    return Path(path).suffix.lower() in (".html", ".htm")


def shows_layers(options: Options) -> bool:
    """Comparing each layer takes a second compilation, so it is done only where it will be seen."""
    return options.verify and options.report is not None and _is_page(options.report)


def as_report(result: "Result") -> dict[str, Any]:
    """The same whether or not the result came from the cache."""
    return {"format": FORMAT} | {name: value for name, value in as_plain(result).items() if name != "cached"}


def read_estimate(path: PathLike) -> "Estimate":
    """From a JSON report."""
    from qnnconv.sdk.compiler import Estimate

    try:
        report = json.loads(Path(path).read_text(encoding="utf-8-sig"))
        if report["format"] != FORMAT:
            raise UsageError(f"{path} has format {report['format']!r}, but this qnnconv reads format {FORMAT}")
        if report["estimate"] is None:
            raise UsageError(f"{path} has no estimate, as the SDK has no estimator for {report['soc']}")
        return Estimate(str(report["estimate"]["soc"]), *(int(report["estimate"][key]) for key in Estimate._fields[1:]))
    except (ValueError, LookupError, TypeError, RecursionError) as error:
        raise UsageError(f"{path} is not a JSON file that --report wrote ({error!r})") from None


def write_report(result: "Result", draft: Path) -> None:
    if _is_page(draft):
        from qnnconv.outputs.report.page import as_html

        draft.write_text(as_html(result), encoding="utf-8")
    else:
        draft.write_text(json.dumps(as_report(result), indent=1) + "\n", encoding="utf-8")
