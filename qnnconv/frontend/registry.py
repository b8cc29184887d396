"""Which builder translates which op. It imports no numpy, as the cache asks it before anything else is loaded."""

import functools
import importlib.metadata
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

from qnnconv.errors import QnnconvError

if TYPE_CHECKING:
    from qnnconv.frontend.builder import OpBuilder

STANDARD_BUILDERS = "op_builders"
REGISTERED: dict[tuple[str, str], "type[OpBuilder]"] = {}  # by domain and op, from the modules imported so far
B = TypeVar("B", bound="type[OpBuilder]")


def register(*ops: str, domain: str = "") -> Callable[[B], B]:
    def add(builder: B) -> B:
        REGISTERED.update({(domain, op): builder for op in ops})
        return builder

    return add


@functools.lru_cache(1)
def entry_points(_search_path: tuple[str, ...]) -> list[importlib.metadata.EntryPoint]:
    """The installed packages of builders. Pass `sys.path`, so that the search is repeated only if that changes."""
    return sorted(importlib.metadata.entry_points(group="qnnconv.op_builders"), key=lambda each: each.name)


@functools.cache
def builders() -> dict[tuple[str, str], "type[OpBuilder]"]:
    """Every builder. Ours load first, so that another package's can replace one."""
    importlib.import_module(STANDARD_BUILDERS)
    for entry in entry_points(tuple(sys.path)):
        try:
            entry.load()
        except Exception as error:
            raise QnnconvError(f"the op builders in {entry.value!r} do not load: {error!r}") from error
    return REGISTERED
