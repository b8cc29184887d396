"""What each field of `Options` holds, read off its declaration, so that the cache and manifests cover new ones."""

import dataclasses
import os
import types
import typing
from pathlib import Path
from typing import Any

from qnnconv.options import Options

TYPES: dict[str, Any] = {field.name: field.type for field in dataclasses.fields(Options)}


def alternatives(annotation: Any) -> tuple[Any, ...]:
    """The members of a union. A quoted type stays as its text."""
    is_union = typing.get_origin(annotation) in (types.UnionType, typing.Union)
    members = typing.get_args(annotation) if is_union else (annotation,)
    return tuple(getattr(member, "__forward_arg__", member) for member in members)


def takes_path(annotation: Any) -> bool:
    """Types are quoted when they need numpy: they stand for arrays, which a file may hold as well."""
    return any(isinstance(each, str) or typing.get_origin(each) is os.PathLike for each in alternatives(annotation))


PATHS = [name for name, annotation in TYPES.items() if takes_path(annotation)]
WRITTEN = [name for name in PATHS if name in ("output", "report") or name.startswith(("dump", "save"))]
READ = [name for name in PATHS if name not in WRITTEN and name != "sdk"]


def named_paths(options: Options, fields: list[str]) -> dict[str, Path]:
    """The paths that those fields hold."""
    values = {name: getattr(options, name) for name in fields}
    return {name: Path(value) for name, value in values.items() if isinstance(value, str | os.PathLike)}
