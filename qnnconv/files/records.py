"""Dataclasses as JSON and back. msgspec follows their types; a conversion that stores nothing never imports it."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

from qnnconv.errors import QnnconvError
from qnnconv.files import PathLike

T = TypeVar("T")


def as_plain(record: object) -> Any:
    """Only the values that JSON has. A NumPy scalar becomes a number, and a dtype its name."""
    import msgspec

    return msgspec.to_builtins(record, enc_hook=lambda value: value.item() if hasattr(value, "item") else str(value))


def from_plain(kind: type[T], plain: object) -> T:
    """The inverse of `as_plain`. Unknown fields are ignored, so that a format can gain some."""
    import msgspec

    return msgspec.convert(plain, kind, dec_hook=lambda dtype_class, name: dtype_class(name))


def as_json(record: object, header: Mapping[str, object]) -> str:
    """The `header` names the file's format, and comes first."""
    return json.dumps({**header, **as_plain(record)}, indent=1) + "\n"


def read_record(path: PathLike, kind: type[T], header: Mapping[str, object], complaint: QnnconvError) -> T:
    """Read what `as_json` wrote. Any other file raises the `complaint`, with the reason added."""
    import msgspec

    try:
        stored = from_plain(dict[str, Any], json.loads(Path(path).read_bytes()))
        for key, expected in header.items():
            if stored.get(key) != expected:
                raise ValueError(f"it has {key} {stored.get(key)!r}, but this qnnconv reads {key} {expected!r}")
        return from_plain(kind, stored)
    except (ValueError, msgspec.ValidationError, RecursionError) as error:
        raise type(complaint)(f"{complaint} ({error})") from None
