"""Symbolic evaluation of attention masks, so that the HTP never computes with their huge numbers.

A masked tensor is a set of cases. Each element is in one case, and its value there is the case's level, such as 0 or
-3.4e38, plus the case's terms, which are ordinary tensors. Levels are added as float32 adds them, here and now; at run
time there are only flags, tensors of 0 and 1 that say where each case holds.
"""

import functools
import itertools
import operator
from collections import Counter
from collections.abc import Iterable, Iterator
from enum import IntEnum
from typing import NamedTuple, TypeAlias

import numpy as np

from qnnconv.graph import Tensor, Trait
from qnnconv.graph import functions as fn
from qnnconv.graph.broadcasts import moved, narrowed
from qnnconv.graph.ops import OPS
from qnnconv.graph.types import BOOL, FLOAT32, FP16_MAX

HUGE = 8000.0  # the least that counts as a mask; -1e4 is the mildest in use
MILD = 32.0  # a smaller offset to a whole row of scores costs them under 1% in fp16
ABSORBING = 2.0**28  # from here on float32 steps by 32, so that a score added to it is lost
LOWEST = float(np.finfo(np.float32).min)
MAX_CASES, MAX_TERMS = 16, 8  # limits on the work; a mask that needs more is left as it is


class Case(NamedTuple):
    level: float
    terms: tuple[Tensor, ...] = ()


Cases: TypeAlias = dict[Case, Tensor]  # each with its flags; flags and terms broadcast to the tensor's shape


class Doubt(IntEnum):
    """What a mask's flags may hold besides 0 and 1. A factor from an input usually holds only those, but need not."""

    NONE = 0
    WHOLE_NUMBERS = 1
    ANYTHING = 2


def total(parts: Iterable[Tensor]) -> Tensor:
    return functools.reduce(operator.add, parts)


def both(a: Tensor, b: Tensor) -> Tensor:
    if b.scalar == 1 or a is b:
        return a
    return b if a.scalar == 1 else a * b


def opposite(flags: Tensor) -> Tensor:
    return flags.inputs[1] if flags.op == "Sub" and flags.inputs[0].scalar == 1 else 1 - flags


def filled(like: Tensor, value: float) -> Tensor:
    return like.graph.constant(np.full((1,) * like.rank, value), FLOAT32)


def collect(found: Iterable[tuple[Case, Tensor]]) -> Cases:
    """Join equal cases, and drop those that hold nowhere."""
    cases: Cases = {}
    for (level, terms), flags in found:
        with np.errstate(over="ignore"):
            case = Case(float(np.float32(level)), () if abs(level) >= ABSORBING else terms)
        flags = cases[case] + flags if case in cases else flags
        cases[case] = narrowed(flags) if flags.is_constant else flags
    return {case: flags for case, flags in cases.items() if flags.scalar != 0}


def plain(x: Tensor) -> Cases:
    """The one case of a tensor that holds no mask."""
    return {Case(0, () if x.scalar == 0 else (x,)): filled(x, 1)}


def of_constant(x: Tensor) -> Cases | None:
    """None if it holds no mask."""
    value = narrowed(x).value
    huge = np.abs(value) >= HUGE
    if not huge.any():
        return None
    # A mask that a bias was added to has many values, close together.
    found = np.unique(value[huge])
    with np.errstate(all="ignore"):
        starts = found[np.append(True, np.diff(found) > HUGE / 4)]
        if len(starts) >= MAX_CASES:
            return None
        usual = np.where(abs(starts + FP16_MAX) < HUGE / 4, -FP16_MAX, np.round(starts, -4))  # so that equal masks tie
        is_spread = np.diff(np.searchsorted(found, starts), append=len(found)) > 1
        chosen = np.where(is_spread & (abs(usual - starts) < HUGE / 4) & (abs(starts) < ABSORBING), usual, starts)
        levels = np.where(huge, chosen[np.searchsorted(starts, value, "right") - 1], 0)
        rest = np.where(np.abs(levels) < ABSORBING, value - levels, 0)
    terms = (x.graph.constant(rest, x.dtype),) if rest.any() else ()
    return collect(
        (Case(level, terms), x.graph.constant(levels == level, FLOAT32)) for level in np.unique(levels).tolist()
    )


def follow(y: Tensor, known: dict[Tensor, Cases]) -> Cases | None:
    """The cases of `y`, from those of its inputs. None for an op that masks are not followed through."""
    sides = [known.get(x) or plain(x) for x in y.inputs]
    masked = any(x in known for x in y.inputs) or abs(y.params.get("pad_constant_value", 0)) >= HUGE
    found = _any_op(y, sides) if masked else _unmasked_op(y)
    cases = collect(found)
    usable = all((level == 0 or abs(level) >= HUGE / 64) and len(terms) <= MAX_TERMS for level, terms in cases)
    return cases if usable and 0 < len(cases) <= MAX_CASES else None


def compared(y: Tensor, cases: Cases, bound: float) -> Tensor:
    """`y` compares a masked tensor with a number."""
    op = "NotEqual" if y.op == "Cast" else y.op
    holds = []
    for (level, terms), flags in cases.items():
        if terms and abs(bound - level) <= FP16_MAX:
            outcome = total(terms).apply(op, bound - level)
        else:
            outcome = filled(y, OPS[op].evaluate(level, bound))
        if outcome.scalar != 0:
            holds.append(both(flags, outcome.cast(FLOAT32)))
    return fn.broadcast_to(total(holds or [filled(y, 0)]).cast(BOOL), y.shape)


def _unmasked_op(y: Tensor) -> Iterator[tuple[Case, Tensor]]:
    match y:
        case Tensor("Log", [x]):  # the HTP's log(0) is -7.6
            zeros = x.apply("Equal", 0).cast(x.dtype)
            yield from [(Case(-np.inf), zeros), (Case(0, ((x + zeros).apply("Log"),)), 1 - zeros)]
        case Tensor("Mul", [x, flags]) if flags.is_constant and flags.size > 1 and _is_flags(flags):
            yield from _chosen(flags, plain(x), {Case(0): filled(x, 1)})


def _any_op(y: Tensor, sides: list[Cases]) -> Iterator[tuple[Case, Tensor]]:
    match y.op:
        case "Add" | "Sub":
            second = sides[1] if y.op == "Add" else dict(_scaled(sides[1], -1))
            for (a, here), (b, there) in itertools.product(sides[0].items(), second.items()):
                yield Case(a.level + b.level, _without_repeats(a.terms + b.terms)), both(here, there)
        case "Neg":
            yield from _scaled(sides[0], -1)
        case "Mul":
            yield from _product(y, sides)
        case "Select":
            condition, _, otherwise = y.inputs
            is_zero_there = condition.op == "Cast" and condition.inputs[0] is otherwise
            yield from _chosen(narrowed(condition), sides[1], plain(filled(y, 0)) if is_zero_there else sides[2])
        case "Max" | "Min":
            yield from _extreme(y.op, *sides)
        case "Clip":
            raised = collect(_extreme("Max", sides[0], _of_param(y, "min_value")))
            yield from _extreme("Min", raised, _of_param(y, "max_value"))
        case "ReduceMax":
            yield from _highest(y, sides[0])
        case "Pad":
            yield from _assembled(y, sides, pad_constant_value=0.0)
            border = y.with_inputs(fn.full(y, y.inputs[0].shape, 0), pad_constant_value=1.0)
            yield from ((case, border) for case in _of_param(y, "pad_constant_value"))
        case _ if y.is_a(Trait.RESHUFFLE):
            for (level, terms), flags in sides[0].items():
                yield Case(level, tuple(moved(y, term) for term in terms)), moved(y, flags)
        case _ if y.is_a("Concat", Trait.INDEXED):
            yield from _assembled(y, sides)


def _of_param(y: Tensor, key: str) -> Cases:
    constant = filled(y, y.params[key])
    return of_constant(constant) or plain(constant)


def _without_repeats(terms: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    while len(counts := Counter(terms)) < len(terms):
        terms = tuple(term if count == 1 else term * count for term, count in counts.items())
    return terms


def _scaled(cases: Cases, factor: float) -> Iterator[tuple[Case, Tensor]]:
    for (level, terms), flags in cases.items():
        yield Case(level * factor, tuple(term * factor for term in terms)), flags


def _chosen(flags: Tensor, chosen: Cases, otherwise: Cases) -> Iterator[tuple[Case, Tensor]]:
    flags = flags.cast(FLOAT32)
    yield from ((case, both(where, flags)) for case, where in chosen.items())
    yield from ((case, both(where, opposite(flags))) for case, where in otherwise.items())


def _product(y: Tensor, sides: list[Cases]) -> Iterator[tuple[Case, Tensor]]:
    zero = plain(filled(y, 0))
    for cases, factor in zip(sides, y.inputs[::-1]):
        if not any(case.level for case in cases):
            continue
        match factor:
            case Tensor("Constant") if factor.scalar is not None:
                yield from _scaled(cases, factor.scalar)
            case Tensor("Add", [flags, _]) if _is_less_one(factor):
                yield from _chosen(narrowed(flags), zero, dict(_scaled(cases, -1)))
            case _ if _is_flags(factor):
                yield from _chosen(narrowed(factor), cases, zero)
            case _:
                continue
        return


def _extreme(op: str, first: Cases, second: Cases) -> Iterator[tuple[Case, Tensor]]:
    for (a, here), (b, there) in itertools.product(first.items(), second.items()):
        if a.level != b.level:
            yield a if (a.level > b.level) == (op == "Max") else b, both(here, there)
        elif a.terms or b.terms:
            left, right = (total(case.terms or [filled(here, 0)]) for case in (a, b))
            yield Case(a.level, (left.apply(op, right),)), both(here, there)
        else:
            yield a, both(here, there)


def _highest(y: Tensor, cases: Cases) -> Iterator[tuple[Case, Tensor]]:
    if len({case.level for case in cases}) < len(cases):
        return
    undecided = filled(y, 1)
    for (level, terms), flags in sorted(cases.items(), key=lambda item: -item[0].level):
        present = fn.reduce(y.op, flags, y.params["axes"])
        tops = (fn.reduce(y.op, fn.where(flags > 0, total(terms), -FP16_MAX), y.params["axes"]),) if terms else ()
        yield Case(level, tops), both(undecided, present)
        undecided = both(undecided, opposite(present))


def _assembled(y: Tensor, sides: list[Cases], **changes: float) -> Iterator[tuple[Case, Tensor]]:
    """Each element of `y` is a copy of one element of one of its float inputs."""
    if y.params.get("reduction"):
        return

    def placed(part: Tensor, at: int) -> Tensor:
        blank = [fn.full(x, x.shape, 0) if x.is_float else x for x in y.inputs]
        return y.with_inputs(*blank[:at], fn.broadcast_to(part, blank[at].shape), *blank[at + 1 :], **changes)

    for at, (x, cases) in enumerate(zip(y.inputs, sides)):
        if x.is_float:
            for (level, terms), flags in cases.items():
                yield Case(level, tuple(placed(term, at) for term in terms)), placed(flags, at)


def doubt_of(y: Tensor, known: dict[Tensor, Cases]) -> Doubt:
    """What `y` itself brings to its flags: a Mul takes its factor for flags."""
    factors = [x for x in y.inputs if y.op == "Mul" and not any(case.level for case in known.get(x, ()))]
    return max((_doubt(x) for x in factors if _is_flags(x) or _is_less_one(x)), default=Doubt.NONE)


def _doubt(x: Tensor) -> Doubt:
    if x.op == "CastIn":
        return Doubt.ANYTHING
    if x.op == "Cast":
        source = x.inputs[0]
        if source.is_float:
            return _doubt(source)
        return Doubt.NONE if source.before(Trait.RESHUFFLE, "Cast").dtype == BOOL else Doubt.WHOLE_NUMBERS
    return max((_doubt(each) for each in x.inputs if each.is_float), default=Doubt.NONE)


def is_mild(x: Tensor) -> bool:
    """Whether it is a mask of a number such as -1000, which fp16 holds, but not with a score's digits beside it."""
    x = x.before(Trait.RESHUFFLE)
    if x.is_constant:
        return x.size > 1 and -HUGE < x.value.min() <= -MILD
    if x.op not in ("Mul", "Select"):
        return False
    numbers = [each for each in x.inputs[-2:] if MILD <= abs(each.scalar or 0) < HUGE]
    return len(numbers) == 1 and all(each in numbers or _is_flags(each) or _is_less_one(each) for each in x.inputs[-2:])


def _is_less_one(x: Tensor) -> bool:
    return x.op == "Add" and x.inputs[1].scalar == -1 and _is_flags(x.inputs[0])


def _is_flags(x: Tensor, depth: int = 24) -> bool:
    """Whether it is made as a tensor of 0 and 1 is: from an input, whole numbers or bools. `_doubt` says how sure."""
    match x:
        case Tensor("Constant"):
            return bool(np.isin(x.value, (0, 1)).all())
        case Tensor("CastIn" | "Cast"):
            return True
        case Tensor("Add", [Tensor("Neg", [flags]), one]) | Tensor("Sub", [one, flags]) if one.scalar == 1:
            return _is_flags(flags, depth - 1)
        case Tensor("Add", [Tensor("Mul", [flags, minus]), one]) if (minus.scalar, one.scalar) == (-1, 1):
            return _is_flags(flags, depth - 1)
    keeps_flags = x.is_a(Trait.RESHUFFLE, "Mul", "Min", "Max", "Concat", "Gather", "Select", "Pad")
    return keeps_flags and depth > 0 and all(_is_flags(each, depth - 3) for each in x.inputs if each.is_float)
