"""Results as the values that JSON has, and back."""

import dataclasses
import os
import types
import typing
from collections.abc import Mapping, Sequence
from typing import Any


def alternatives(annotation: Any) -> tuple[Any, ...]:
    is_union = typing.get_origin(annotation) in (types.UnionType, typing.Union)
    members = typing.get_args(annotation) if is_union else (annotation,)
    return tuple(getattr(member, "__forward_arg__", member) for member in members)


def takes_path(annotation: Any) -> bool:
    return any(isinstance(each, str) or typing.get_origin(each) is os.PathLike for each in alternatives(annotation))


def as_plain(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        value = vars(value)
    elif hasattr(value, "_asdict"):
        value = value._asdict()
    if isinstance(value, Mapping):
        return {key: as_plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [as_plain(each) for each in value]
    if hasattr(value, "item"):
        return value.item()  # a numpy scalar
    return value if value is None or isinstance(value, str | int | float) else str(value)


def from_plain(annotation: Any, value: Any) -> Any:
    """What `as_plain` was given, which had this type."""
    import numpy as np

    if value is None:
        return None
    annotation = alternatives(annotation)[0]
    kind, arguments = typing.get_origin(annotation) or annotation, typing.get_args(annotation)
    if kind is np.dtype:
        return np.dtype(value)
    if dataclasses.is_dataclass(kind) or hasattr(kind, "_fields"):
        types = typing.get_type_hints(kind)
        return annotation(**{name: from_plain(types[name], each) for name, each in value.items()})
    if kind in (dict, Mapping):
        return {key: from_plain(arguments[1], each) for key, each in value.items()}
    if kind in (list, Sequence):
        return [from_plain(arguments[0], each) for each in value]
    return tuple(value) if kind is tuple else value
