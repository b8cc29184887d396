"""Writing files whole or not at all."""

import contextlib
import os
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

from qnnconv.errors import QnnconvError, UsageError

PathLike = str | os.PathLike[str]


@contextlib.contextmanager
def replacing(target: PathLike, keep: Iterable[PathLike] = ()) -> Iterator[Path]:
    """A path to write to, which takes `target`'s place if the block ends without an error.

    `keep` lists the files that the work reads, which `target` must not be.
    """
    path = Path(target).resolve()
    if path.exists() and any(Path(source).exists() and path.samefile(source) for source in keep):
        raise UsageError(f"writing {target} would overwrite one of the files that it is made from")
    if path.exists() and not path.is_file():
        raise QnnconvError(f"cannot write {target}: it is not a plain file")
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".qnnconv-") as folder:
        yield (draft := Path(folder, path.name))
        draft.replace(path)
