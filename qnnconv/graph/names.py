"""Unique names. Inside a graph tensors have none, so ours can only clash with those of its inputs and outputs."""

import itertools
from collections.abc import Iterable


class NamePool:
    """Hands out names that differ from each other and from all those it began with."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self._taken = set(taken)
        self._counter = itertools.count(1)

    def get_unique_name(self, stem: str) -> str:
        candidates = (f"{stem}_{number}" for number in self._counter)
        name = next(each for each in candidates if each not in self._taken)
        self._taken.add(name)
        return name
