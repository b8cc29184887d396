"""Checking the values of a TOML table against Python types."""

import difflib
import typing
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from qnnconv.errors import UsageError
from qnnconv.files.records import alternatives, takes_path

_WORDS = {str: "text in quotes", int: "a whole number", float: "a number", bool: "true or false"}
ARRAY = "ArrayLike"  # as `Options` quotes it


def check_table(table: Mapping[str, Any], types: Mapping[str, Any]) -> None:
    for key, value in table.items():
        if key not in types:
            near = difflib.get_close_matches(key.lower().replace("-", "_").removeprefix("no_"), types, 1)
            hint = f"Did you mean {near[0]!r}?" if near else f"The keys are {', '.join(types)}"
            raise UsageError(f"unknown key {key!r}. {hint}")
        if not _fits(value, types[key]):
            raise UsageError(f"{key} must be {_describe(types[key])}, not {value!r}")


def _fits(value: Any, annotation: Any) -> bool:
    if len(members := alternatives(annotation)) > 1:
        return any(_fits(value, member) for member in members)
    kind, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if members == (ARRAY,):
        return _is_array(value) or (isinstance(value, str) and value.lower().endswith(".npy"))
    if takes_path(annotation):
        return isinstance(value, str)
    if kind is Literal:
        return value in arguments
    if kind in (Mapping, dict):
        return isinstance(value, dict) and all(_fits(each, arguments[1]) for each in value.values())
    if kind in (Sequence, list, tuple):
        return isinstance(value, list) and all(_fits(each, arguments[0]) for each in value)
    if annotation is float:
        return type(value) in (int, float) and abs(value) < 1e300
    return annotation is Any or type(value) is annotation


def _is_array(value: Any) -> bool:
    return all(map(_is_array, value)) if isinstance(value, list) else isinstance(value, int | float)


def _describe(annotation: Any) -> str:
    if alternatives(annotation) == (ARRAY,):
        return "numbers or the path of an .npy file"
    if takes_path(annotation):
        return "a path in quotes"
    if len(members := alternatives(annotation)) > 1:
        return ", or ".join(_describe(member) for member in members if member is not type(None))
    kind, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if kind is Literal:
        return f"one of {', '.join(map(repr, arguments))}"
    if kind in (Mapping, dict):
        return "a table" if arguments[1] is Any else f"a table where each value is {_describe(arguments[1])}"
    if kind in (Sequence, list, tuple):
        return f"a list where each item is {_describe(arguments[0])}"
    return _WORDS.get(annotation, str(annotation))
