"""The input_list.txt of Qualcomm's tools: a line for each sample, naming a .raw file for each input."""

import math
import os
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from qnnconv.errors import QnnconvError
from qnnconv.graph import Array
from qnnconv.samples.arrays import Port, Sample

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


def read_raw_sample(line: ListedSample, ports: Sequence[Port], source: Path) -> Sample:
    by_name = {port.name: port for port in ports}
    names = [name or port.name for (name, _), port in zip(line, ports)]
    if len(line) != len(ports) or set(names) != by_name.keys():
        given = [name or file.name for name, file in line]
        raise QnnconvError(f"each line of {source} needs a file for each of {list(by_name)}, but one has {given}")
    return {name: _raw_array(file, by_name[name], source) for name, (_, file) in zip(names, line)}


def _raw_array(file: Path, port: Port, source: Path) -> Array:
    """In the input's own type or, as Qualcomm's tools take it by default, in float32."""
    if not file.is_file():
        raise QnnconvError(f"{source} names {file}, which does not exist")
    count, size = math.prod(port.shape), file.stat().st_size
    if size not in (count * 4, count * port.dtype.itemsize):
        raise QnnconvError(f"{file} has {size} bytes, but input {port} takes {count * port.dtype.itemsize}")
    if size == count * 4:
        floats = np.fromfile(file, np.float32).reshape(port.shape)
        # Read as floats, int32 values are subnormal or NaN, never whole.
        if port.dtype.kind == "f" or (floats == np.rint(floats)).all():
            return floats.astype(port.dtype)
    narrowed = size != count * port.dtype.itemsize
    return np.fromfile(file, np.int32 if narrowed else port.dtype).reshape(port.shape).astype(port.dtype)


_exists = os.path.isfile  # unlike Path.is_file, it does not raise for a name that is too long
