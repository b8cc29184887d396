"""Results as the values that JSON has."""

import dataclasses
from collections.abc import Mapping
from typing import Any


def as_plain(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        value = vars(value)
    elif hasattr(value, "_asdict"):
        value = value._asdict()
    if isinstance(value, Mapping):
        return {key: as_plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [as_plain(each) for each in value]
    return value if value is None or isinstance(value, str | int | float) else str(value)
