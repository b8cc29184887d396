"""Views of a conversion's result."""

import json

from qnnconv.files import PathLike, replacing
from qnnconv.report.plain import as_plain
from qnnconv.result import Result


def write_report(result: Result, path: PathLike) -> None:
    with replacing(path) as draft:
        draft.write_text(json.dumps({"format": 1, **as_plain(result)}, indent=1) + "\n", encoding="utf-8")
