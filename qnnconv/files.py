"""Writing files whole or not at all."""

import contextlib
import errno
import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

from qnnconv.errors import QnnconvError, UsageError

PathLike = str | os.PathLike[str]

_SHELL = Path("/bin/sh")
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@contextlib.contextmanager
def replacing(target: PathLike, keep: Iterable[PathLike] = ()) -> Iterator[Path]:
    """A path to write to, alone in its folder, which takes `target`'s place if the block ends without an error.

    `keep` lists the files that the work reads, which `target` must not be.
    """
    check_target(target, keep)
    path = Path(target).resolve()
    try:
        with scratch_folder(next(parent for parent in path.parents if parent.exists())) as folder:
            yield (draft := folder / Path(target).name)
            path.parent.mkdir(parents=True, exist_ok=True)
            draft.replace(path)
    except OSError as error:
        if error.errno not in _NO_ROOM:
            raise
        raise QnnconvError(f"cannot write {target}: {error.strerror}") from None


def check_target(target: PathLike, keep: Iterable[PathLike]) -> None:
    if not (path := Path(target)).exists():
        return
    if any(Path(source).exists() and path.samefile(source) for source in keep):
        raise UsageError(f"writing {target} would overwrite one of the files that it is made from")
    if not path.is_file():
        raise QnnconvError(f"cannot write {target}: it is not a plain file")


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
