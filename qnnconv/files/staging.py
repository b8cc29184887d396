"""Writing files whole or not at all."""

import contextlib
import errno
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Self

from qnnconv.errors import QnnconvError, UsageError
from qnnconv.files import PathLike

_SHELL = Path("/bin/sh")
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_REMOVE = 'rm -rf "$0"'
_PUT_BACK = 'for file in "$0"/* "$0"/.[!.]*; do mv -f "$file" "$0"/..; done; rmdir "$0"'


class StagedFiles:
    """Drafts that take their targets' places, all or none, when the `with` block ends without an error."""

    def __init__(self, sources: Callable[[], Iterable[PathLike]] = tuple) -> None:
        """`sources` lists the files that the work reads, which no target may be. It is called if a target exists."""
        self._sources = sources
        self._folders = contextlib.ExitStack()
        self._reserved: set[str] = set()
        self._targets: dict[Path, Path] = {}  # by draft
        self._companions: set[Path] = set()  # the drafts that were adopted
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
        draft = self.folder_near(real_path(target).parent) / Path(target).name
        self._targets[draft] = Path(target)
        return draft

    def folder_near(self, folder: Path) -> Path:
        """A scratch folder from which a rename reaches `folder`, which need not exist yet."""
        folder = real_path(folder)
        return self._folders.enter_context(scratch_folder(next(p for p in (folder, *folder.parents) if p.exists())))

    def adopt(self, drafts: Iterable[Path], folder: Path) -> None:
        """Stage finished files, which lie in one of our scratch folders, for `folder`."""
        for draft in drafts:
            self.reserve(folder / draft.name)
            self._targets[draft] = folder / draft.name
            self._companions.add(draft)

    def remove(self, obsolete: Iterable[Path]) -> None:
        """Delete these files once the drafts are in place, unless a draft has replaced them."""
        self._obsolete += obsolete

    def reserve(self, target: PathLike) -> None:
        """Refuse a target that is a source, is not a plain file, or is taken already."""
        if os.path.basename(target) in ("", ".", ".."):  # noqa: PTH119 (a Path drops the final slash)
            raise UsageError(f"'{target}' names a folder. Give the name of the file to write")
        real_path(path := Path(target))
        if path.exists():
            if any(Path(source).exists() and path.samefile(source) for source in self._sources()):
                raise UsageError(f"writing {target} would overwrite one of the files that it is made from")
            if not path.is_file():
                raise QnnconvError(f"cannot write {target}: it is not a plain file")
        if _place(path) in self._reserved:
            raise UsageError(f"two of the outputs would be written to {target}. Give each a name of its own")
        self._reserved.add(_place(path))

    def _commit(self) -> None:
        places = {draft: real_path(target) for draft, target in self._targets.items()}
        obsolete = [real_path(file.parent) / file.name for file in self._obsolete if _place(file) not in self._reserved]
        earlier = [file for file in dict.fromkeys([*places.values(), *obsolete]) if os.path.lexists(file)]
        replaced = [file for file in earlier if file.is_file()]
        for draft, place in places.items():
            place.parent.mkdir(parents=True, exist_ok=True)
            if place in replaced:
                _copy_access(place, draft)
            elif replaced and draft in self._companions:  # it holds the same weights as the files beside it
                _copy_access(replaced[0], draft)
        if len(places) == 1 and not obsolete:
            shutil.move(*places.popitem())  # one rename is all or nothing by itself
        else:
            _replace_all(places, earlier)


def _replace_all(places: Mapping[Path, Path], earlier: Sequence[Path]) -> None:
    """The earlier files go aside first, so that no reader finds a mix. They come back if a step fails, or we die."""
    aside = {file.parent: _new_name(file.parent) for file in earlier}
    with contextlib.ExitStack() as sweepers, contextlib.ExitStack() as undo:
        for folder in aside.values():
            sweepers.enter_context(_if_killed(_PUT_BACK, folder))
            folder.mkdir(0o700)
            undo.callback(folder.rmdir)  # which fails, and so keeps them, if some could not come back
        for file in reversed(earlier):
            undo.callback(_move_if_there, aside[file.parent] / file.name, file)
            _move_if_there(file, aside[file.parent] / file.name)
        for draft, place in places.items():
            undo.callback(place.unlink, missing_ok=True)
            shutil.move(draft, place)
        undo.pop_all()
    for folder in aside.values():
        shutil.rmtree(folder, ignore_errors=True)


def _move_if_there(file: Path, place: Path) -> None:
    with contextlib.suppress(FileNotFoundError):
        file.replace(place)


def _copy_access(earlier: Path, draft: Path) -> None:
    status = earlier.stat()
    if sys.platform != "win32":
        with contextlib.suppress(OSError):  # only root gives a file away, but others may still set its group
            os.chown(draft, status.st_uid if os.geteuid() == 0 else -1, status.st_gid)
    draft.chmod(status.st_mode & 0o777)


def real_path(path: PathLike) -> Path:
    """With its links followed. It need not exist, but a loop of links is an error."""
    try:
        Path(path).stat()
    except OSError as error:
        if error.errno == errno.ELOOP:
            raise QnnconvError(f"{path} leads into a loop of symbolic links") from None
    return Path(os.path.realpath(path))


def _place(path: Path) -> str:
    return os.path.realpath(path).casefold()  # as on Windows, so that a command means the same everywhere


def no_temporary_room(error: OSError) -> QnnconvError:
    problem = f"cannot write in the temporary folder {tempfile.gettempdir()}: {error.strerror}"
    return QnnconvError(f"{problem}. Set TMPDIR to a folder with more room")


@contextlib.contextmanager
def scratch_folder(parent: PathLike | None = None) -> Iterator[Path]:
    """A private folder that is removed after the block, and on POSIX even if this process is killed."""
    folder = _new_name(parent or tempfile.gettempdir())
    with _if_killed(_REMOVE, folder):
        try:
            try:
                folder.mkdir(0o700)
            except OSError as error:
                raise QnnconvError(f"cannot write in {folder.parent}: {error.strerror}") from None
            yield folder
        except OSError as error:
            if parent is None and error.errno in (errno.ENOSPC, errno.EDQUOT):
                raise no_temporary_room(error) from None
            raise
        finally:
            shutil.rmtree(folder, ignore_errors=True)


def _new_name(parent: PathLike) -> Path:
    return Path(parent, f".qnnconv-{os.urandom(8).hex()}").absolute()


@contextlib.contextmanager
def _if_killed(script: str, folder: Path) -> Iterator[None]:
    """On POSIX, a shell runs the script if this process dies within the block. In it, $0 is the folder."""
    with contextlib.ExitStack() as stack:
        if _SHELL.exists():
            # `read` returns when our end of the pipe closes, which the system does however we die.
            command = [str(_SHELL), "-c", f"read _; {script}", str(folder)]
            quiet = subprocess.DEVNULL
            sweeper = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=quiet, stderr=quiet, start_new_session=True
            )
            stack.callback(stack.enter_context(sweeper).kill)
        yield
