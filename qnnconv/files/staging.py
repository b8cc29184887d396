"""Writing files whole or not at all."""

import contextlib
import errno
import os
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Self

from qnnconv.errors import QnnconvError, UsageError
from qnnconv.files import PathLike

_SHELL = Path("/bin/sh")
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class StagedFiles:
    """Drafts that take their targets' places, in the order added, when the `with` block ends without an error."""

    def __init__(self, sources: Callable[[], Iterable[PathLike]] = tuple) -> None:
        """`sources` lists the files that the work reads, which no target may be. It is called if a target exists."""
        self._sources = sources
        self._folders = contextlib.ExitStack()
        self._reserved: set[str] = set()
        self._targets: dict[Path, Path] = {}  # by draft
        self._obsolete: list[Path] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        with self._folders:
            if error is None:
                self._commit()
            elif isinstance(error, OSError) and error.errno in _NO_ROOM:
                target = next(iter(self._targets.values()), "the output")
                raise QnnconvError(f"cannot write {target}: {error.strerror}") from None

    def add(self, target: PathLike) -> Path:
        """Where to write what becomes `target`. The draft is alone in its folder."""
        self.reserve(target)
        draft = self.folder_near(Path(target).resolve().parent) / Path(target).name
        self._targets[draft] = Path(target)
        return draft

    def folder_near(self, folder: Path) -> Path:
        """A scratch folder from which a rename reaches `folder`, which need not exist yet."""
        folder = folder.resolve()
        return self._folders.enter_context(scratch_folder(next(p for p in (folder, *folder.parents) if p.exists())))

    def adopt(self, drafts: Iterable[Path], folder: Path) -> None:
        """Stage finished files, which lie in one of our scratch folders, for `folder`."""
        for draft in drafts:
            self.reserve(folder / draft.name)
            self._targets[draft] = folder / draft.name

    def remove(self, obsolete: Iterable[Path]) -> None:
        """Delete these files once the drafts are in place, unless a draft has replaced them."""
        self._obsolete += obsolete

    def reserve(self, target: PathLike) -> None:
        """Refuse a target that is a source, is not a plain file, or is taken already."""
        if (path := Path(target)).exists():
            if any(Path(source).exists() and path.samefile(source) for source in self._sources()):
                raise UsageError(f"writing {target} would overwrite one of the files that it is made from")
            if not path.is_file():
                raise QnnconvError(f"cannot write {target}: it is not a plain file")
        if _place(path) in self._reserved:
            raise UsageError(f"two of the outputs would be written to {target}. Give each a name of its own")
        self._reserved.add(_place(path))

    def _commit(self) -> None:
        for draft, target in self._targets.items():
            target.resolve().parent.mkdir(parents=True, exist_ok=True)
            shutil.move(draft, target.resolve())
        for file in self._obsolete:
            if _place(file) not in self._reserved:
                file.unlink(missing_ok=True)


def _place(path: Path) -> str:
    return os.path.realpath(path).casefold()  # as on Windows, so that a command means the same everywhere


@contextlib.contextmanager
def scratch_folder(parent: PathLike | None = None) -> Iterator[Path]:
    """A private folder that is removed after the block, and on POSIX even if this process is killed."""
    folder = Path(parent or tempfile.gettempdir(), f".qnnconv-{os.urandom(8).hex()}").absolute()
    with contextlib.ExitStack() as stack:
        if _SHELL.exists():
            # `read` returns when our end of the pipe closes, which the system does however we die.
            command = [str(_SHELL), "-c", 'read _; rm -rf "$0"', str(folder)]
            quiet = subprocess.DEVNULL
            sweeper = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=quiet, stderr=quiet, start_new_session=True
            )
            stack.callback(stack.enter_context(sweeper).kill)
        stack.callback(shutil.rmtree, folder, ignore_errors=True)
        try:
            folder.mkdir(0o700)
        except OSError as error:
            raise QnnconvError(f"cannot write in {folder.parent}: {error.strerror}") from None
        yield folder
