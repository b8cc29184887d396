"""Converting the values of a TOML table to Python types, with errors in the words of TOML."""

import difflib
import functools
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from msgspec import inspect

from qnnconv.errors import QnnconvError, UsageError
from qnnconv.samples.arrays import map_array

_WORDS = {
    inspect.StrType: "text in quotes",
    inspect.IntType: "a whole number",
    inspect.FloatType: "a number",
    inspect.BoolType: "true or false",
    Path: "a path in quotes",
    np.ndarray: "numbers or the path of an .npy file",
}


def read_table(table: Mapping[str, Any], types: Mapping[str, Any], home: Path) -> dict[str, Any]:
    """Each value as the type of its key. Paths are relative to `home`."""
    values = {}
    for key, value in table.items():
        if key not in types:
            near = difflib.get_close_matches(key.lower().replace("-", "_").removeprefix("no_"), types, 1)
            hint = f"Did you mean {near[0]!r}?" if near else f"The keys are {', '.join(types)}"
            raise UsageError(f"unknown key {key!r}. {hint}")
        try:
            values[key] = msgspec.convert(value, types[key], dec_hook=functools.partial(_path_or_array, home))
            if isinstance(value, float) and not math.isfinite(value):
                raise msgspec.ValidationError
        except msgspec.ValidationError:
            raise UsageError(f"{key} must be {_describe(inspect.type_info(types[key]))}, not {value!r}") from None
    return values


def _path_or_array(home: Path, kind: type, value: Any) -> Any:
    if kind is Path and isinstance(value, str) and "\0" not in value:
        return (home / value.replace("\\", "/")).absolute()  # a manifest that was written on Windows runs on Linux
    if kind is np.ndarray and isinstance(value, str) and value.lower().endswith(".npy"):
        try:
            return map_array(_path_or_array(home, Path, value))
        except (OSError, QnnconvError) as error:
            raise UsageError(f"the constant {value!r} cannot be read: {error}") from None
    if kind is np.ndarray and (numbers := np.asarray(value)).dtype.kind in "biuf":
        return numbers
    raise TypeError  # which msgspec turns into a ValidationError


def _describe(kind: inspect.Type) -> str:
    match kind:
        case inspect.UnionType():
            return ", or ".join(_describe(each) for each in kind.types if not isinstance(each, inspect.NoneType))
        case inspect.LiteralType():
            return f"one of {', '.join(map(repr, kind.values))}"
        case inspect.ListType():
            return f"a list where each item is {_describe(kind.item_type)}"
        case inspect.DictType(value_type=inspect.AnyType()):
            return "a table"
        case inspect.DictType():
            return f"a table where each value is {_describe(kind.value_type)}"
    return _WORDS[kind.cls if isinstance(kind, inspect.CustomType) else type(kind)]
