"""Einsum, planned as matrix products."""

import math
import re
from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np

from qnnconv.frontend.builder import OpBuilder, register
from qnnconv.graph import Tensor
from qnnconv.graph import functions as fn
from qnnconv.graph.ops.definition import require

MAX_OPERANDS_SEARCHED = 5  # every order of so many is tried; more are ordered greedily
_TERM = r"[A-Za-z]*(\.\.\.)?[A-Za-z]*"

Label = str | int  # a letter, or for an axis of the ellipsis its place from the end


class Term(NamedTuple):
    tensor: Tensor
    labels: list[Label]

    def arranged(self, *groups: Sequence[Label]) -> Tensor:
        """With one axis for each group of labels. A label that it lacks has length 1."""
        sizes = dict(zip(self.labels, self.tensor.shape))
        perm = [self.labels.index(label) for group in groups for label in group if label in sizes]
        return self.tensor.transpose(perm).reshape([math.prod(sizes.get(x, 1) for x in group) for group in groups])


@register("Einsum")
class EinsumBuilder(OpBuilder):
    def build(self, *operands: Tensor, equation: str) -> Tensor:
        terms, output = _parse(equation, operands)
        sizes = _sizes(terms)
        if 0 in sizes.values():
            return fn.full(operands[0], [sizes[label] for label in output], 0)
        terms = [_diagonal(_without_unit_axes(term)) for term in terms]
        for step in _plan(terms, output):
            chosen = [terms.pop(at) for at in sorted(step, reverse=True)][::-1]
            while len(chosen) > 1:
                a, b, *chosen = chosen
                chosen.insert(0, _contract(a, b, {x for term in (*terms, *chosen) for x in term.labels} | set(output)))
            terms += chosen
        return _summed(terms[0], output).arranged(*([label] for label in output))


def _parse(equation: str, operands: Sequence[Tensor]) -> tuple[list[Term], list[Label]]:
    equation = "".join(equation.split())
    require(re.fullmatch(rf"{_TERM}(,{_TERM})*(->{_TERM})?", equation), f"{equation!r} is no equation")
    left, arrow, right = equation.partition("->")
    texts = left.split(",")
    require(len(texts) == len(operands), f"{equation!r} has {len(texts)} terms for {len(operands)} inputs")
    terms = [Term(x, _labels(text, x.rank - len(text.replace("...", "")))) for text, x in zip(texts, operands)]
    for text, (x, labels) in zip(texts, terms):
        require(len(labels) == x.rank, f"the term {text!r} does not fit shape {list(x.shape)}")
    counts = Counter(label for term in terms for label in term.labels)
    if not arrow:
        right = "..." + "".join(sorted(x for x, count in counts.items() if count == 1 and isinstance(x, str)))
    output = _labels(right, sum(isinstance(label, int) for label in counts))
    known = len(set(output)) == len(output) and set(output) <= set(counts)
    require(known, f"the result {right!r} repeats a label, or has one that no input has")
    return terms, output


def _labels(text: str, unnamed_axes: int) -> list[Label]:
    before, ellipsis, after = text.partition("...")
    return [*before, *range(-unnamed_axes if ellipsis else 0, 0), *after]


def _sizes(terms: Sequence[Term]) -> dict[Label, int]:
    sizes: dict[Label, int] = {}
    for x, labels in terms:
        for label, size in zip(labels, x.shape):
            known = sizes.get(label, 1)
            require(1 in (known, size) or known == size, f"axis {label!r} has both lengths {known} and {size}")
            sizes[label] = known if size == 1 else size
    return sizes


def _without_unit_axes(term: Term) -> Term:
    """They broadcast, as absent ones do."""
    units = [axis for axis, size in enumerate(term.tensor.shape) if size == 1]
    return Term(fn.squeeze(term.tensor, units), [x for axis, x in enumerate(term.labels) if axis not in units])


def _diagonal(term: Term) -> Term:
    x, labels = term
    for label in [label for label, count in Counter(labels).items() if count > 1]:
        repeats = [axis for axis, each in enumerate(labels) if each == label]
        others = [axis for axis in range(x.rank) if axis not in repeats]
        joined = x.transpose(others + repeats).reshape((*(x.shape[axis] for axis in others), -1))
        step = sum(x.shape[repeats[0]] ** power for power in range(len(repeats)))
        x, labels = fn.slice_axis(joined, -1, 0, None, step), [*(labels[axis] for axis in others), label]
    return Term(x, labels)


def _plan(terms: Sequence[Term], output: Sequence[Label]) -> list[tuple[int, ...]]:
    """Which terms to multiply at each step, for the fewest multiplications. The product goes to the list's end."""
    if len(terms) <= 2:
        return [tuple(range(len(terms)))]
    numbers = {label: number for number, label in enumerate(dict.fromkeys(x for term in terms for x in term.labels))}
    arguments: list[Any] = []
    for x, labels in terms:
        arguments += [np.broadcast_to(0, x.shape), [numbers[label] for label in labels]]
    search = "optimal" if len(terms) <= MAX_OPERANDS_SEARCHED else "greedy"
    path, _ = np.einsum_path(*arguments, [numbers[x] for x in output if x in numbers], optimize=(search, 2**31))
    return path[1:]


def _summed(term: Term, needed: Collection[Label]) -> Term:
    axes = [axis for axis, label in enumerate(term.labels) if label not in needed]
    return Term(fn.reduce("ReduceSum", term.tensor, axes, keep=False), [x for x in term.labels if x in needed])


def _contract(a: Term, b: Term, needed: set[Label]) -> Term:
    if a.tensor.is_constant:  # weights go on the right
        a, b = b, a
    a, b = _summed(a, needed | set(b.labels)), _summed(b, needed | set(a.labels))
    batch = [x for x in a.labels if x in b.labels and x in needed]
    inner = [x for x in a.labels if x not in needed]
    rows, columns = [x for x in a.labels if x not in b.labels], [x for x in b.labels if x not in a.labels]
    if not inner:
        each = [[label] for label in a.labels + columns]
        return Term(a.arranged(*each) * b.arranged(*each), a.labels + columns)
    sizes, stack = _sizes([a, b]), [[label] for label in batch]
    product = fn.matmul(a.arranged(*stack, rows, inner), b.arranged(*stack, inner, columns))
    return Term(product.reshape([sizes[x] for x in batch + rows + columns]), batch + rows + columns)
