"""Views of a conversion's result."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

from qnnconv.report.plain import as_plain

if TYPE_CHECKING:
    from qnnconv.result import Result

FORMAT = 1


def as_report(result: "Result") -> dict[str, Any]:
    """The same whether or not the result came from the cache."""
    return {"format": FORMAT} | {name: value for name, value in as_plain(result).items() if name != "cached"}


def write_report(result: "Result", draft: Path) -> None:
    draft.write_text(json.dumps(as_report(result), indent=1) + "\n", encoding="utf-8")
