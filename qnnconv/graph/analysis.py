"""Dataflow analysis: facts about a tensor that follow from those about its inputs."""

from collections.abc import Callable, Iterable
from typing import TypeVar

from qnnconv.graph.tensor import Tensor

Fact = TypeVar("Fact")


def propagate(
    end: Tensor,
    facts: dict[Tensor, Fact],
    derive: Callable[[Tensor], Fact],
    sources: Callable[[Tensor], Iterable[Tensor]] = lambda y: y.inputs,
) -> Fact:
    """The fact about `end`. Each that `facts` lacks is derived once, after those of its sources, and is added to it."""
    stack = [end]  # a chain of ops can be longer than Python lets a function recurse
    while stack:
        if (top := stack[-1]) in facts:
            stack.pop()
        elif missing := [x for x in sources(top) if x not in facts]:
            stack += missing
        else:
            facts[top] = derive(top)
    return facts[end]
