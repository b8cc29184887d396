"""The input_list.txt of Qualcomm's tools: a line for each sample, naming a .raw file for each input."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from qnnconv.errors import QnnconvError

ListedSample = Sequence[tuple[str, Path]]  # each input's name, or "" if the list gives none, and its file


def is_input_list(path: Path) -> bool:
    """As opposed to a folder or an .npz file."""
    if path.suffix.lower() in (".npz", ".npy") or not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(4) != b"PK\x03\x04"


def read_input_list(path: Path) -> list[ListedSample]:
    """Paths are relative to the list, or else to the working folder. Whether the files exist is not checked."""
    try:
        lines = [line.strip() for line in path.read_text(encoding="utf-8-sig").splitlines()]
    except UnicodeDecodeError as error:
        raise QnnconvError(f"{path} is neither an .npz file nor an input list in UTF-8: {error}") from None
    return [_sample(line, path.parent) for line in lines if line and line[0] not in "#%"]


def _sample(line: str, home: Path) -> ListedSample:
    """Spaces separate the entries, but a path may hold them too."""
    if ":=" in line:
        entries = re.split(r"(?<=\S)\s+(?=\S+:=)", line)
    else:
        entries = [line] if _exists(_find(line, home)) else re.findall(r'"[^"]*"|\S+', line)
    return [(name, _find(text, home)) for name, _, text in (entry.rpartition(":=") for entry in entries)]


def _find(text: str, home: Path) -> Path:
    path = Path(text.strip().strip('"').replace("\\", "/"))
    return path if _exists(path) and not _exists(home / path) else home / path


_exists = os.path.isfile  # unlike Path.is_file, it does not raise for a name that is too long
