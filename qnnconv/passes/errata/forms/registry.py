"""The list of other forms, and applying those that a plan asks for."""

from collections.abc import Callable, Hashable
from typing import NamedTuple

from qnnconv.graph import Graph, Kind, Tensor
from qnnconv.graph.errata import barrier
from qnnconv.graph.rewrite import Root, Rule, Rules, rewrite
from qnnconv.graph.types import BOOL

TO_CODES = ("Quantize", "Convert")  # what the storage stage makes of a FakeQuantize


class Form(NamedTuple):
    ops: tuple[Root, ...]
    rule: Rule
    change: str  # for the summary


FORMS: dict[str, Form] = {}  # the likeliest and cheapest first


def signature(y: Tensor) -> Hashable:
    """Alike for an op before and after it takes its storage type, and for the same op in repeated blocks."""
    return "FakeQuantize" if y.is_a(*TO_CODES) else y.op, y.shape, *(x.shape for x in y.inputs)


def apply_forms(graph: Graph, chosen: tuple[tuple[Hashable, str], ...]) -> None:
    for wanted, name in chosen:
        rules = Rules()

        @rules(*FORMS[name].ops)
        def take_other_form(y: Tensor, wanted: Hashable = wanted, rule: Rule = FORMS[name].rule) -> Tensor | None:
            readers = set(y.readers)
            other = rule(y) if signature(y) == wanted else None
            is_there_already = other is None or not readers.isdisjoint(graph.order([other]))
            return None if is_there_already else other

        rewrite(graph, rules, once=True)


def form(change: str, *ops: Root) -> Callable[[Rule], Rule]:
    """Registers another form of these ops, or of any op."""

    def add(rule: Rule) -> Rule:
        FORMS[rule.__name__] = Form(ops or tuple(Kind), rule, change)
        return rule

    return add


def behind_barrier(x: Tensor) -> Tensor:
    if not x.inputs:
        return x
    return x & x if x.dtype == BOOL else barrier(x) if x.is_float else barrier(x).cast(x.dtype)
