"""Finding the formulas that no fixed factor keeps within fp16, such as a power spectrum, and scaling them at run time.

Such a formula ends in an op that brings its values back to an ordinary size, mostly a Log, a root or a division.
"""

import contextlib
import math
from collections.abc import Collection, Sequence

from qnnconv.graph import Array, Graph, Kind, Tensor, Trait
from qnnconv.graph.interpret import trace
from qnnconv.graph.ranges import Bounds
from qnnconv.graph.types import FP16_MAX
from qnnconv.passes.canonicalize.extremes import divisor_limits
from qnnconv.passes.fp16.filter_banks import refine_filter_bank, unpooled_filter_banks
from qnnconv.passes.fp16.overflow import (
    CLOSE_CALL,
    Run,
    compute_within_range,
    example_run,
    measure,
    prevent_overflow,
    scaling_for,
)
from qnnconv.passes.fp16.shared_exponents import shareable_axes
from qnnconv.passes.fp16.wide_range import Wide, can_widen, widened
from qnnconv.passes.plan import Plan
from qnnconv.samples.samples import Samples
from qnnconv.samples.snr import output_snr_db
from qnnconv.samples.uses import is_learned

UNHARMED_DB = 50.0  # what the ends of fp16's range may cost one op; its rounding alone leaves 66 dB
SMALL_FACTOR = 2.0**-5  # such as 1/60, from seconds to minutes
_LOGARITHMS = ("Log", "Log1p")
_CARRYING = (Trait.PRODUCT, "Sqrt", "Pow", "Add", "Mul", "Max", "Clip")
_MAGNIFYING = ("Log", "Sqrt", "Rsqrt", "Pow", "Div")  # of a faint value they make one that counts


def keep_within_range(graph: Graph, plan: Plan, samples: Samples) -> list[Array]:
    """As `prevent_overflow`, but for inputs of every plausible size, and scaling at run time where it has to."""
    if not plan.stays_float(graph):  # integer codes could not carry a mantissa and an exponent
        return prevent_overflow(graph, samples)
    others = samples.plausible(graph)[1:]
    if (run := example_run(graph, samples, may_skip=not others)) is None:
        return []
    runs = [run, *(measure(graph, feeds) for feeds in others)]
    # A fixed factor is cheaper. It serves one size of input, and values that do not span as much as a logarithm's.
    needed = _harmed(graph, run, _ends(run, overflows=_LOGARITHMS))
    needed += [y for other in runs[1:] for y in _harmed(graph, other, _ends(other))]
    if needed:
        formulas = _formulas(graph, needed, runs)
        for bank in unpooled_filter_banks(graph, needed) if plan.io_type == "model" else ():
            with graph.at(bank.origin):
                refined = refine_filter_bank(bank)
            formulas = {refined if y is bank else y for y in formulas}
        widen(graph, formulas)
        run = measure(graph, run.feeds)
    if run.beyond and scaling_for(graph, run) is None and (harmed := _harmed(graph, run, _ends(run))):
        formulas = _formulas(graph, harmed, [run])
        trial, clones = graph.copy()
        widen(trial, {clones[y] for y in formulas})
        with contextlib.suppress(IndexError):
            if scaling_for(trial, measure(trial, run.feeds)) is not None:
                widen(graph, formulas)
                run = measure(graph, run.feeds)
    return prevent_overflow(graph, samples, run)


def widen_large_integers(graph: Graph, samples: Samples) -> None:
    """Whole numbers of unknown size that the model shrinks, such as seconds divided by 3600, may well pass 65504."""
    casts = {y: ends for y in graph.order() if y.op == "Cast" and can_widen(y) and (ends := _shrinking(y))}
    if casts:
        ranges = samples.ranges(graph)
        bounds = Bounds(given={x: ranges[x.name] for x in graph.inputs if x.name in ranges})
        if found := [y for cast, ends in casts.items() if bounds.magnitude(cast) == math.inf for y in (cast, *ends)]:
            widen(graph, found)


def _shrinking(x: Tensor, depth: int = 4) -> list[Tensor]:
    """The ops from `x` to each Log and each small factor that it soon meets."""
    found = []
    for y in (y for y in x.readers if all(each is x or each.is_constant for each in y.inputs)):
        goes_on = depth and y.is_a(Trait.VIEW, "Add", "Mul", "Abs", "Relu", "Max")
        rest = _shrinking(y, depth - 1) if goes_on else []
        if rest or y.op in _LOGARITHMS or (y.op == "Mul" and 0 < abs(y.inputs[1].scalar or 0) <= SMALL_FACTOR):
            found += [y, *rest]
    return found


def widen(graph: Graph, formulas: Collection[Tensor]) -> None:
    """Compute these ops on mantissas and exponents. Every tensor keeps its values for the ops outside."""
    wide: dict[Tensor, Wide] = {}
    shareable = shareable_axes([y for y in graph.order() if y in formulas])
    for y in graph.order():
        if y in formulas or (y.is_a(Trait.COMPARISON) and any(x in wide for x in y.inputs)):
            with graph.at(y.origin):
                readers = list(y.readers)
                made = widened(y, lambda x: wide.get(x) or Wide.of(x), shareable.get(y, ()))
                plain = made.narrow() if isinstance(made, Wide) else made
                if plain is not y:
                    graph.replace(y, plain, readers)
                if isinstance(made, Wide):
                    wide[plain] = made
    graph.prune()
    graph.rewrites["scale_at_run_time"] += len(formulas)
    graph.notes.append(f"{len(formulas)} ops scale their values at run time, which is slower, to stay within fp16")


def _is_large(x: Tensor, run: Run) -> bool:
    size = run.peaks.get(x, 0)
    return size > CLOSE_CALL or any(
        y.op == "Div" and size > divisor_limits(x)[1] for y in x.readers if y.inputs[-1] is x
    )


def _faint(run: Run) -> dict[Tensor, None]:
    """The tensors with faint values, and those that still carry their loss, as the root of a faint power does."""
    carriers: dict[Tensor, None] = {}
    for y in (y for y in run.peaks if y.inputs and all(x.is_constant for x in y.inputs[1:])):
        is_root = y.op in ("Sqrt", "Pow") and y.inputs[0] in run.faint
        if is_root or (y.inputs[0] in carriers and y.is_a(Trait.RESHUFFLE, *_CARRYING) and not is_learned(y)):
            carriers[y] = None
    return {x: None for x in run.peaks if x in run.faint or x in carriers}


def _ends(run: Run, overflows: Sequence[str] = ()) -> list[Tensor]:
    """The ops that magnify faint values, and those that make large ones small. `overflows` limits the latter."""
    large = [x for x in run.peaks if _is_large(x, run)]

    def shrinks(y: Tensor, x: Tensor) -> bool:
        return run.peaks.get(y, 0) <= (FP16_MAX if run.peaks[x] > FP16_MAX else CLOSE_CALL)

    ends = [y for x in large for y in x.readers if (y.op in overflows if overflows else shrinks(y, x))]
    for x in _faint(run):
        ends += [y for y in x.readers if y.op in _MAGNIFYING and x is y.inputs[y.op == "Div"]]
    return [y for y in dict.fromkeys(ends) if can_widen(y)]


def _harmed(graph: Graph, run: Run, ends: list[Tensor]) -> list[Tensor]:
    """Those of the ends that come out wrong within fp16's range, even if the earlier ones among those are cured."""
    exact = {y: value for y, value in trace(graph, run.feeds, ends) if y in ends}
    harmed = []

    def compute(y: Tensor, inputs: list[Array]) -> Array:
        value = compute_within_range(y, inputs)
        if y in exact and output_snr_db(exact[y], value) < UNHARMED_DB:
            harmed.append(y)
            return exact[y]
        return value

    with contextlib.suppress(IndexError):
        for _ in trace(graph, run.feeds, ends, compute=compute):
            pass
    return harmed


def _formulas(graph: Graph, ends: list[Tensor], runs: Sequence[Run]) -> set[Tensor]:
    """The ends, and the ops before them as far back as their values are too large or too faint in some run."""
    found, order = set(ends), graph.order(ends)
    faint = {x for run in runs for x in _faint(run)}
    for x in filter(can_widen, reversed(order)):
        is_large = any(_is_large(x, run) for run in runs)
        if found.intersection(x.readers) and (is_large or (x in faint and not is_learned(x))):
            found.add(x)
    for y in order:  # moving plain values loses nothing
        if y.is_a(Kind.MOVEMENT) and not found.intersection(y.inputs):
            found.discard(y)
    return found
