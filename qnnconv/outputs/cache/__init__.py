"""Finished conversions, kept under a hash of everything that decides their bytes."""

import contextlib
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from qnnconv.files.records import as_plain, from_plain
from qnnconv.frontend.reader import Model
from qnnconv.options import Options
from qnnconv.outputs.cache.key import Uncacheable, cache_key
from qnnconv.outputs.cache.store import Entry
from qnnconv.sdk.locate import find_sdk

if TYPE_CHECKING:
    from qnnconv.outputs.delivery import Build
    from qnnconv.outputs.result import Result


def through_cache(
    model: Model, options: Options, sources: Mapping[str, list[Path]], draft: Path, build: "Build"
) -> "Result":
    """Restore `draft` from the cache, or else build it and keep a copy."""
    before, entry = _stamps(sources), None
    with contextlib.suppress(Uncacheable):
        entry = Entry(cache_key(model, options, sources, find_sdk(options.sdk)))
    if entry and (kept := entry.restore(draft)) is not None:
        from qnnconv.outputs.result import Result

        return from_plain(Result, kept | {"cached": True})
    result = build(model, options, draft)
    if entry and _stamps(sources) == before:  # else the key is that of files that were changed under us
        entry.save(draft, as_plain(result) | {"output": ""})
    return result


def _stamps(sources: Mapping[str, list[Path]]) -> list[tuple[int, int]]:
    statuses = [file.stat() for files in sources.values() for file in files if file.exists()]
    return [(status.st_size, status.st_mtime_ns) for status in statuses]
