"""The files that one conversion writes, which appear together or not at all."""

import contextlib
import os
import shutil
from collections.abc import Callable, Iterable
from pathlib import Path

from qnnconv.errors import UsageError
from qnnconv.files import check_target, replacing


class Drafts(contextlib.ExitStack):
    """Every draft takes its target's place when the `with` block ends without an error."""

    def __init__(self, sources: Callable[[], Iterable[Path]]) -> None:
        """`sources` lists the files that are read. It is only called if a target exists."""
        super().__init__()
        self._sources = sources
        self._targets: set[str] = set()

    def add(self, target: Path) -> Path:
        """Where to write what becomes `target`."""
        self.reserve(target)
        return self.enter_context(replacing(target))

    def reserve(self, target: Path) -> None:
        """Refuse a target that is a source, or is taken already."""
        if target.exists():
            check_target(target, self._sources())
        place = os.path.realpath(target).casefold()  # as on Windows, so that a command means the same everywhere
        if place in self._targets:
            raise UsageError(f"two of the outputs would be written to {target}. Give each a name of its own")
        self._targets.add(place)

    def adopt(self, files: Iterable[Path], folder: Path) -> None:
        """Move finished files into `folder`."""
        for file in sorted(files):
            shutil.move(file, self.add(folder / file.name))
