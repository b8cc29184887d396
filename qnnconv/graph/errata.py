"""The registry of errata: the SDK's faults, each with its workaround. `Plan.disabled_rules` switches one off."""

from collections.abc import Callable
from typing import NamedTuple

from qnnconv.graph.graph import Graph
from qnnconv.graph.integers import INT32_MIN
from qnnconv.graph.rewrite import Root, Rule, Rules
from qnnconv.graph.tensor import Tensor
from qnnconv.graph.types import INT32

TRIED_SDKS = ("2.49", "2.53")  # every reproducer has been run on these


class Seen(NamedTuple):
    sdks: tuple[str, ...] = TRIED_SDKS
    chip: str | None = "SA8255"  # None if it was not recorded
    reproduces: bool = True


class Erratum(NamedTuple):
    topic: str
    text: str  # "before -> after. The fault, for users."
    seen: Seen


SEEN = Seen()
SEEN_ONCE = Seen(("2.53",), None, reproduces=False)
ERRATA: dict[str, Erratum] = {}


class Errata(Rules):
    """The errata of one topic. As a decorator it also registers each rule, with its docstring as the text."""

    def __init__(self, topic: str) -> None:
        super().__init__()
        self.topic = topic

    def __call__(self, *roots: Root, seen: Seen = SEEN) -> Callable[[Rule], Rule]:
        def add(rule: Rule) -> Rule:
            self.declare(seen, **{rule.__name__: rule.__doc__ or ""})
            return Rules.__call__(self, *roots)(rule)

        return add

    def declare(self, seen: Seen = SEEN, /, **texts: str) -> None:
        """Register workarounds that live elsewhere: each is a rule of that name, or code that asks `avoids`."""
        ERRATA.update({name: Erratum(self.topic, text, seen) for name, text in texts.items()})


def avoids(graph: Graph, name: str) -> bool:
    """Whether to work round an erratum that has just been met. If so, that is counted as a rewrite."""
    if name in graph.disabled_rules:
        return False
    graph.rewrites[name] += 1
    return True


def barrier(x: Tensor) -> Tensor:
    """The same values, from an op that the SDK's compiler does not see through. Integers come out as int32."""
    return x.apply("Max", x) if x.is_float else x.cast(INT32).apply("Max", INT32_MIN)
