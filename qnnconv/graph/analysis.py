"""Facts about a tensor that follow from those about its inputs."""

from collections.abc import Iterable
from typing import Generic, TypeVar

from qnnconv.graph import Tensor

Fact = TypeVar("Fact")


class Derived(Generic[Fact]):
    """Finds each tensor's fact once, when asked, and without recursion: a chain may be of any length."""

    def __init__(self) -> None:
        self._facts: dict[Tensor, Fact] = {}

    def sources(self, tensor: Tensor) -> Iterable[Tensor]:
        """The inputs that `derive` will ask about."""
        raise NotImplementedError

    def derive(self, tensor: Tensor) -> Fact:
        raise NotImplementedError

    def __call__(self, tensor: Tensor) -> Fact:
        stack = [tensor]
        while stack:
            if (top := stack[-1]) in self._facts:
                stack.pop()
            elif missing := [x for x in self.sources(top) if x not in self._facts]:
                stack += missing
            else:
                self._facts[top] = self.derive(top)
        return self._facts[tensor]
