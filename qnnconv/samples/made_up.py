"""Made-up inputs to try a model on, each guessed from what the graph does with it."""

from collections.abc import Mapping
from typing import Literal, TypeAlias, get_args

import numpy as np

from qnnconv.graph import Array, Graph, Kind, Tensor, Trait
from qnnconv.graph.integers import INT32_MAX
from qnnconv.graph.interpret import evaluate, trace
from qnnconv.graph.types import BOOL
from qnnconv.samples.hints import Span, span_of
from qnnconv.samples.signals import signal_for
from qnnconv.samples.uses import (
    ORDERINGS,
    Use,
    indexes,
    is_arithmetic,
    is_gate,
    is_mask_or_ids,
    keeps_values,
    reads_as_mask,
    uses,
)

# Nothing in a graph says how large its floats and bytes are, so there is a choice.
Style: TypeAlias = Literal["normal", "positive", "small", "minute"]
STYLES: tuple[Style, ...] = get_args(Style)
_RANGES = {"positive": (0.5, 1.0), "small": (0.005, 0.01), "minute": (1e-4, 2e-4)}
_BYTES = {"positive": (100, 127), "small": (16, 47), "minute": (0, 1)}

_SMALL_COUNT = 5  # integers of unknown size lie below it
_LAST_STEP = 999  # of a diffusion model's thousand
_DOMAINS = (Span(0.05, 0.95), Span(-0.95, 0.95), Span(1.05, 4))  # of a logit, of Acos and Atanh, and of Acosh
_PARTIAL = ("Sqrt", "Rsqrt", "Log", "Log1p", "Pow")  # they have no value for some inputs


def told_spans(graph: Graph) -> dict[str, Span]:
    """For the inputs whose size the graph itself tells."""
    domains = {name: Span(*ends) for name, ends in graph.domains.items()}
    return {str(x.name): span for x in graph.inputs if (span := span_of(x))} | domains


def likely_spans(graph: Graph) -> dict[str, Span]:
    """For time steps, soft masks, and inputs of formulas with a narrow domain. Real inputs may lie outside these."""
    return {str(x.name): span for x in graph.inputs if not is_mask_or_ids(x) and (span := _likely_span(x))}


def _likely_span(x: Tensor) -> Span | None:
    if x.is_float:
        return _time_span(x) or _domain(x) or (Span(0, 1) if is_gate(x) else None)
    is_position = (x.rank > 1 and x.shape[-1] > 1) or any(y.op in ORDERINGS for y, _ in uses(x, is_arithmetic))
    return None if is_position else _time_span(x)


def made_up_inputs(
    graph: Graph, style: Style = "normal", seed: int = 0, spans: Mapping[str, Span] | None = None
) -> dict[str, Array]:
    """Inputs fill their `spans`, by default those that the graph tells. The style is for the others."""
    rng = np.random.default_rng(seed)
    spans = likely_spans(graph) | told_spans(graph) if spans is None else spans
    feeds = {str(x.name): np.asarray(_made_up(x, rng, style, spans.get(str(x.name))), x.dtype) for x in graph.inputs}
    indexing = {x: [y for y, read in uses(x, is_arithmetic) if indexes(y, read)] for x in graph.inputs}
    for _ in range(32):  # indices that are computed from an input can still be too large; 32 halvings leave 0
        if (y := _first_out_of_range(graph, feeds, [y for found in indexing.values() for y in found])) is None:
            break
        for x in graph.inputs:
            if y in indexing[x] and x.dtype != BOOL:
                feeds[str(x.name)] = (feeds[str(x.name)] // 2).astype(x.dtype)
    return feeds


def is_never_negative(x: Tensor) -> bool:
    """Whether it, or a sum of it, is divided by or goes into a root or a logarithm. Weights and soft masks are."""

    def keeps_sign(y: Tensor, read: Tensor) -> bool:
        is_shifted = y.op in ("Add", "Mul") and y.inputs[1].is_constant
        return is_shifted or keeps_values(y, read) or y.is_a(Trait.AVERAGES, "ReduceSum", "CumSum")

    def needs_positive(y: Tensor, read: Tensor) -> bool:
        if y.op == "Pow":
            return y.inputs[1].scalar is None or y.inputs[1].scalar % 1 != 0 or y.inputs[1].scalar < 0
        return y.op in _PARTIAL or (y.op == "Div" and read is y.inputs[1])

    return any(needs_positive(*use) for use in uses(x, keeps_sign))


def _made_up(x: Tensor, rng: np.random.Generator, style: Style, span: Span | None) -> Array:
    direct = list(uses(x, keeps_values))
    if x.dtype == BOOL:
        return _mask(x, direct)
    if x.dtype.itemsize == 1 and style != "normal" and (span is None or span == span_of(x)):
        return rng.integers(*_BYTES[style], x.shape, endpoint=True)
    if span is not None:
        if any(map(reads_as_mask, direct)) and span.overall == (0, 1):
            return _mask(x, direct)
        return _within(x, span, rng)
    if tables := [y.inputs[0].shape[y.params.get("axis", 0)] for y, read in direct if indexes(y, read)]:
        if any(y.op == "Pow" and read is y.inputs[1] for y, read in direct):  # large exponents would overflow
            tables.append(_SMALL_COUNT)
        return _ids(x, min(*tables, np.iinfo(x.dtype).max if x.dtype.kind in "iu" else 2048), rng)
    if x.is_float:
        return _floats(x, direct, rng, style)
    steps = np.broadcast_to(np.arange(x.shape[-1]), x.shape)
    nearby = list(uses(x, is_arithmetic))
    if counters := [c for y, _ in nearby if y.op in ORDERINGS for c in y.inputs if c.is_constant and c.size > 1]:
        last = int(min(INT32_MAX, *(c.value.max() for c in counters)))  # lengths, or positions in a cache
        return np.maximum(last - (steps[..., ::-1] if x.rank > 1 else 0 * steps), 1)
    if x.size == 1 and (settings := [n for y, _ in direct if y.op == "Equal" and (n := y.inputs[1].scalar)]):
        return np.full(x.shape, max(settings))  # such as a sample rate
    if any(y.op in ("Sin", "Cos") for y, _ in nearby):
        return steps
    if any(y.op == "Sub" and y.dtype == np.uint64 and read is y.inputs[0] for y, read in direct):
        return rng.integers(_SMALL_COUNT, 2 * _SMALL_COUNT, x.shape)  # a negative difference would wrap beyond int32
    return _mask(x, direct) if any(map(reads_as_mask, direct)) else rng.integers(1, _SMALL_COUNT, x.shape)


def _ids(x: Tensor, count: int, rng: np.random.Generator) -> Array:
    """Special tokens cause the largest activations, and are at the ends of a vocabulary."""
    ids = rng.integers(0, count, x.size)
    special = [0, 1, 2, count - 1][: x.size // 4]
    ids[1 : 1 + len(special)] = np.minimum(special, count - 1)
    return ids.reshape(x.shape)


def _floats(x: Tensor, direct: list[Use], rng: np.random.Generator, style: Style) -> Array:
    if style != "normal":
        return rng.uniform(*_RANGES[style], x.shape)
    if any(map(reads_as_mask, direct)):
        return _mask(x, direct)
    return _within(x, Span(*_RANGES["positive"]), rng) if is_never_negative(x) else signal_for(x, rng)


def _within(x: Tensor, span: Span, rng: np.random.Generator) -> Array:
    """Values that reach the ends of the span. Silence stays at zero, and whole numbers stay whole."""
    low, high = span
    if not x.is_float:
        limits = np.iinfo(x.dtype if x.dtype.itemsize < 4 else np.int32)
        low, high = np.clip(np.ceil(low), limits.min, limits.max), np.clip(np.floor(high), limits.min, limits.max)
    elif is_never_negative(x) and np.min(low) < 0 < np.min(high):
        low = np.maximum(low, np.divide(high, 64))
    values = signal_for(x, rng)
    if x.size < 8:  # too few to reach both ends, so they lie in the upper half
        values = rng.random(x.shape)
    elif np.allclose(low, np.negative(high), 1e-2):
        values /= max(values.max(), -values.min())
    else:
        values -= (values.max() + values.min()) / 2
        values /= values.max()
    if x.dtype.itemsize > 4 or (not x.is_float and x.dtype.itemsize == 4):
        values = values.astype(np.float64)
    values *= np.subtract(high, low) / 2
    values += np.add(high, low) / 2
    values.clip(low, high, out=values)
    return np.rint(values, out=values) if not x.is_float or span.overall == (0, 255) else values


def _time_span(x: Tensor) -> Span | None:
    """For a time step or a position: it goes into Sin or Cos, times frequencies that span several decades."""
    factors: dict[Tensor, float] = {}
    for y, read in uses(x, is_arithmetic):
        factor = factors.setdefault(read, 1.0)
        constant = next((each for each in y.inputs if each.is_constant and each.is_float), None)
        if y.op in ("Mul", "MatMul") and constant is not None:
            if y.size == read.size and constant.scalar:
                factor *= abs(constant.scalar)
            elif constant.size > 1 and constant.size == max(constant.shape):
                sizes = np.abs(constant.value)
                has_waves = any(z.op in ("Sin", "Cos") for z, _ in uses(y, is_arithmetic))
                if has_waves and 0 < sizes.min() < sizes.max() / 100:
                    return Span(0, _LAST_STEP / max(factor * float(sizes.max()), 1))
        factors.setdefault(y, factor)
    return None


def _domain(x: Tensor) -> Span | None:
    """Where a formula of this input alone has values, if that is neither everywhere nor for all positive numbers."""

    def is_defined(probe: Array) -> bool:
        values = {x: probe}
        for y, read in uses(x, lambda y, read: y in values):
            if y.is_a(Trait.RESHUFFLE, "CastIn"):
                values[y] = values[read]
            elif y.is_a(Kind.ELEMENTWISE) and all(each in values or each.scalar is not None for each in y.inputs):
                values[y] = evaluate(y, [values.get(each, np.asarray(each.scalar)) for each in y.inputs])
        return not any(np.isnan(value).any() for y, value in values.items() if y.op in _PARTIAL)

    if is_defined(np.geomspace(0.05, 4, 16)):
        return None
    defined = [span for span in _DOMAINS if is_defined(np.linspace(*span.overall, 16))]
    return defined[-1] if defined else None


def _mask(x: Tensor, direct: list[Use]) -> Array:
    """Ones, then a quarter of zeros for padding. A model that sums its mask expects a full cache, and gets no zeros."""
    counted = any(y.op == "ReduceSum" and not y.is_float for y, _ in direct)
    return np.broadcast_to(np.arange(x.shape[-1]) < x.shape[-1] - (0 if counted else x.shape[-1] // 4), x.shape)


def _first_out_of_range(graph: Graph, feeds: dict[str, Array], lookups: list[Tensor]) -> Tensor | None:
    for tensor, value in trace(graph, feeds, [y.inputs[1] for y in lookups]):
        for y in tensor.readers:
            if indexes(y, tensor) and value.max() >= y.inputs[0].shape[y.params.get("axis", 0)]:
                return y
    return None
