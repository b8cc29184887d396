"""Entries on disk. Each is one zip file, put in place by a rename, so jobs that share a cache need no locks."""

import contextlib
import json
import os
import shutil
from pathlib import Path
from typing import Any
from zipfile import ZipFile

import platformdirs

from qnnconv.errors import QnnconvError, UsageError
from qnnconv.files.staging import StagedFiles

FORMAT = 1
DEFAULT_LIMIT_MB = 4000
_MAIN, _BESIDE, _RESULT = "output", "beside/", "result.json"
_CHUNK = 2**20


class Entry:
    """One conversion's output, the files beside it, and its result as plain values."""

    def __init__(self, key: str) -> None:
        root = os.environ.get("QNNCONV_CACHE_DIR") or platformdirs.user_cache_dir("qnnconv", appauthor=False)
        self._key = key
        self._path = Path(root, f"v{FORMAT}", f"{key}.zip")
        limit = os.environ.get("QNNCONV_CACHE_MB") or str(DEFAULT_LIMIT_MB)
        if not limit.isdecimal():
            raise UsageError(f"QNNCONV_CACHE_MB is {limit!r}, but must be a whole number of megabytes")
        self._limit = int(limit) * 10**6

    def restore(self, draft: Path) -> dict[str, Any] | None:
        """Write the files as `draft` and beside it. None, and no files, if the entry is missing or damaged."""
        places: dict[str, Path] = {}
        try:
            with ZipFile(self._path) as archive:  # which checks each member's CRC as it is read
                record = json.loads(archive.read(_RESULT))
                # An EPContext model refers to the files beside it by names that come from its own, so that must match.
                if record["key"] != self._key or (record["beside"] and record["name"] != draft.name):
                    return None
                places = {_MAIN: draft} | {_BESIDE + name: draft.with_name(name) for name in record["beside"]}
                for member, place in places.items():
                    with archive.open(member) as source, place.open("wb") as sink:
                        shutil.copyfileobj(source, sink, _CHUNK)
        except Exception:  # damage shows as any of a dozen errors, and the cure is always to convert again
            for place in places.values():
                place.unlink(missing_ok=True)
            return None
        with contextlib.suppress(OSError):
            os.utime(self._path)  # marks it as recently used
        return record["result"]

    def save(self, draft: Path, result: dict[str, Any]) -> None:
        """A cache that is full or cannot be written never fails a conversion."""
        beside = sorted(file for file in draft.parent.iterdir() if file != draft and file.is_file())
        if sum(file.stat().st_size for file in [draft, *beside]) > self._limit:
            return
        record = {"key": self._key, "name": draft.name, "beside": [file.name for file in beside], "result": result}
        with contextlib.suppress(OSError, QnnconvError):
            self._path.parent.mkdir(0o700, parents=True, exist_ok=True)  # it holds the user's weights
            with StagedFiles() as staged, ZipFile(staged.add(self._path), "w", strict_timestamps=False) as archive:
                archive.writestr(_RESULT, json.dumps(record))
                archive.write(draft, _MAIN)
                for file in beside:
                    archive.write(file, _BESIDE + file.name)
            self._evict()

    def _evict(self) -> None:
        """Remove the least recently used entries that exceed the limit."""
        entries, total = [], 0
        for path in self._path.parent.glob("[0-9a-f]" * 64 + ".zip"):
            with contextlib.suppress(FileNotFoundError):  # another job may be evicting too
                status = path.stat()
                entries.append((status.st_mtime_ns, status.st_size, path))
        for _, size, path in sorted(entries, reverse=True):
            if (total := total + size) > self._limit:
                path.unlink(missing_ok=True)
