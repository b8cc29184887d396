"""Other plans to try when a binary fails its check, the likeliest and fastest first."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeVar

from qnnconv import pipeline
from qnnconv.checking.checker import Checker, Extent, Fault, Verdict
from qnnconv.checking.emulation import Trial
from qnnconv.checking.excerpts import Excerpt, ops_of
from qnnconv.checking.locating import Site, find_miscompiled, locating_bar
from qnnconv.checking.refusals import refusal
from qnnconv.errors import QnnconvError, UnsupportedModel
from qnnconv.graph import Graph, Trait
from qnnconv.graph.cost import floor_cycles
from qnnconv.passes.canonicalize import canonicalize
from qnnconv.passes.errata.forms import FORMS, signature
from qnnconv.passes.fp16 import make_fp16_safe
from qnnconv.passes.optimize import optimize
from qnnconv.passes.plan import Care, Plan
from qnnconv.sdk.chips import estimator_for
from qnnconv.sdk.level import level_for
from qnnconv.sdk.toolchain import Toolchain

MAX_TRIALS = 400  # plans in one search; a count and not a time, so that the outcome is the same on every machine
SUSPECTS = 8  # ops, from where a fault shows backwards, whose other forms are tried
ENOUGH_FORMS = 3  # that work, to choose the fastest from
CLEAR_GAIN_DB = 6.0  # any change moves the rounding errors about, and may gain a few dB by luck

T = TypeVar("T")


class Remedy(NamedTuple):
    plan: Plan
    note: str
    is_proven: bool  # whether it is known to cure this fault, so that what fails afterwards is another


class Remedies:
    def __init__(self, toolchain: Toolchain, runs: bool) -> None:
        self._toolchain, self._runs = toolchain.quiet(), runs
        self._trials = 0
        self._tried: list[Plan] = []
        self.site: Site | None = None  # of the last miscompilation

    def suggest(self, checker: Checker, plan: Plan, failure: Verdict) -> Iterator[Remedy]:
        self.site = None
        if failure.fault is Fault.MISCOMPILED:
            sources = [self._at_site(checker, plan, failure), _finer(plan, failure), self._everywhere(checker, plan)]
        else:
            sources = [_finer(plan, failure), self._without_rules(checker, plan, failure)]
            sources += (
                [self._at_site(checker, plan, failure)] if failure.fault is Fault.INACCURATE and self._runs else []
            )
        for remedy in (remedy for source in sources for remedy in source):
            if remedy.plan not in self._tried and self._may_try():
                self._tried.append(remedy.plan)
                yield remedy

    def refusal(self, checker: Checker, failure: Verdict) -> UnsupportedModel:
        return refusal(checker, failure, self.site)

    def _may_try(self) -> bool:
        self._trials += 1
        return self._trials <= MAX_TRIALS

    def _at_site(self, checker: Checker, plan: Plan, failure: Verdict) -> Iterator[Remedy]:
        """Finds where the SDK goes wrong, and tries other forms on just the ops round that place."""
        self.site = site = find_miscompiled(failure, self._toolchain, self._runs)
        if site is None or site.op.origin is None:
            return
        node, op = site.op.origin
        unchanged = _structure(_final(checker, plan))
        surroundings = [{y.origin for y in ops} for ops in (site.window, site.beginning)]

        def rank(other: Plan) -> tuple[bool, int] | None:
            """None if the fault stays in the window. Else whether it stays in the whole beginning, and the cycles."""
            with contextlib.suppress(QnnconvError):
                final = _final(checker, other)
                if other.choices == plan.choices and _structure(final) == unchanged:
                    return None
                whole = Trial.of(final, failure.trial.sample, other)
                window, beginning = (Excerpt(final, {y for y in ops_of(final) if y.origin in s}) for s in surroundings)
                if window.graph.outputs and is_right(trial := whole.excerpt(window)):
                    stays = surroundings[0] != surroundings[1] and not is_right(whole.excerpt(beginning))
                    return stays, self._cycles(trial, checker)
            return None

        def is_right(trial: Trial) -> bool:
            return trial.fault_db(self._toolchain, locating_bar(failure), self._runs) is None

        partial: list[tuple[tuple[bool, int], Remedy]] = []  # they may be one step of a cure
        for candidates in (_other_forms(plan, site), _other_settings(checker, plan, failure.trial.graph)):
            working: list[tuple[tuple[bool, int], Remedy]] = []
            for other, change in candidates:
                if other not in self._tried and self._may_try() and (found := rank(other)):
                    note = f"the SDK miscompiled {node!r} ({op}), which is repaired by {change}"
                    (partial if found[0] else working).append((found, Remedy(other, note, True)))
                if len(working) == ENOUGH_FORMS:
                    break
            yield from (remedy for _, remedy in sorted(working, key=lambda each: each[0]))
        yield from (remedy for _, remedy in partial)

    def _cycles(self, trial: Trial, checker: Checker) -> int:
        plan = replace(trial.plan, soc=estimator_for(trial.plan.soc))
        with contextlib.suppress(QnnconvError):
            binary = pipeline.build([trial.graph], plan, [checker.subject.samples], self._toolchain, None)
            if estimate := binary.estimates[trial.graph.name]:
                return max(estimate.cycles, floor_cycles(trial.graph))
        return 2**62

    def _everywhere(self, checker: Checker, plan: Plan) -> Iterator[Remedy]:
        """For a fault that shows only in the whole graph."""
        repaired = "the SDK miscompiled the graph, which is repaired by"
        for other, change in _other_levels(plan, _final(checker, plan)):
            yield Remedy(other, f"{repaired} {change}", False)
        plain = _without(plan, _fired(checker, plan, optimize))
        yield Remedy(plain, f"{repaired} leaving it unoptimized", False)

    def _without_rules(self, checker: Checker, plan: Plan, failure: Verdict) -> Iterator[Remedy]:
        """Finds by simulation a rewrite of ours that is unsound for this model, or too much for fp16."""

        def works(rules: Sequence[str]) -> bool:
            other = _without(plan, rules)
            if not self._may_try():
                return False
            with contextlib.suppress(QnnconvError):
                verdict = checker.judge(_final(checker, other), other, None, Extent.NOTHING)
                is_clear = not rules or min(verdict.snr_db) >= min(failure.snr_db, default=0) + CLEAR_GAIN_DB
                return is_clear and not verdict.fault
            return False

        if works([]):
            return
        optional = _fired(checker, plan, optimize)
        culprits = fewest(optional, works) if optional and works(optional) else []
        if not culprits and not checker.subject.quantizes:
            culprits = next(([rule] for rule in _fired(checker, plan, canonicalize) if works([rule])), [])
        if culprits:
            note = f"the rewrite {' and '.join(culprits)} would spoil this model, and is left out"
            yield Remedy(_without(plan, culprits), note, True)


def fewest(items: Sequence[T], works: Callable[[Sequence[T]], bool]) -> list[T]:
    """Given that all the items together work and none does not, some that do, found by bisection."""
    needed: list[T] = []
    while items and not (needed and works(needed)):
        too_few, enough = 0, len(items)
        while enough - too_few > 1:
            middle = (too_few + enough) // 2
            too_few, enough = (too_few, middle) if works([*needed, *items[:middle]]) else (middle, enough)
        needed.append(items[enough - 1])
        items = items[: enough - 1]
    return needed


def _finer(plan: Plan, failure: Verdict) -> Iterator[Remedy]:
    """The activations' tables err a little everywhere, so they have no one place."""
    has_tables = any(y.is_a("Gelu", "Sigmoid", "Tanh") and y.is_float for y in failure.trial.graph.order())
    if has_tables and failure.fault is not Fault.UNSOUND and failure.error is None:
        for care, how in ((Care.UNFUSED, "run unfused"), (Care.WRITTEN_OUT, "are written out")):
            if care > plan.care:
                yield Remedy(replace(plan, care=care), f"activations {how}, which is slower, to stay accurate", False)


def _other_forms(plan: Plan, site: Site) -> Iterator[tuple[Plan, str]]:
    suspects = sorted(site.window[: 2 * SUSPECTS], key=lambda y: y.is_a(Trait.CAST, "Dequantize"))[:SUSPECTS]
    for name, form in FORMS.items():
        for y in dict.fromkeys(suspects):
            if y.is_a(*form.ops) and y.op != "CastIn" and (signature(y), name) not in plan.forms:
                yield replace(plan, forms=(*plan.forms, (signature(y), name))), form.change.format(op=y.op)


def _other_settings(checker: Checker, plan: Plan, final: Graph) -> Iterator[tuple[Plan, str]]:
    yield from _other_levels(plan, final)
    for rule in _fired(checker, plan, optimize):
        yield _without(plan, [rule]), f"leaving out the rewrite {rule}"


def _other_levels(plan: Plan, final: Graph) -> Iterator[tuple[Plan, str]]:
    for level in (3, 2, 1):
        if level_for(final, level) != level_for(final, plan.choices.level):
            yield replace(plan, choices=plan.choices._replace(level=level)), f"compiling at level {level}"


def _without(plan: Plan, rules: Sequence[str]) -> Plan:
    return replace(plan, disabled_rules=plan.disabled_rules | set(rules))


def _final(checker: Checker, plan: Plan) -> Graph:
    pipeline.run_stages(graph := checker.subject.translate(), plan, checker.subject.samples)
    return graph


def _fired(checker: Checker, plan: Plan, stage: pipeline.Stage) -> list[str]:
    """The rules that this stage applies to the graph, and that no earlier stage does."""
    graph, samples = checker.subject.translate(), checker.subject.samples
    if stage is optimize:
        pipeline.run_stages(graph, plan, samples, until=make_fp16_safe)
    earlier = set(graph.rewrites)
    pipeline.run_stages(graph, plan, samples, until=stage)
    return [rule for rule in graph.rewrites if rule not in earlier]


def _structure(graph: Graph) -> list[tuple[str, tuple[int, ...], object]]:
    return [(y.op, y.shape, y.dtype) for y in graph.order()]
