"""The sizes of input that a binary must be right for, where nothing tells which of them is meant."""

import contextlib
from collections.abc import Collection, Mapping
from typing import NamedTuple

import numpy as np

from qnnconv.graph import Array, Graph, Tensor
from qnnconv.graph.cost import macs
from qnnconv.graph.interpret import trace
from qnnconv.graph.types import FP16_MAX, FP16_SMALLEST_NORMAL
from qnnconv.samples.arrays import Sample
from qnnconv.samples.hints import Span
from qnnconv.samples.made_up import is_never_negative, made_up_inputs
from qnnconv.samples.signals import colour_axis
from qnnconv.samples.snr import snr_db
from qnnconv.samples.uses import grows, is_learned

QUIET, FRACTIONS, PIXELS = Span(-0.03, 0.03), Span(0, 1), Span(0, 255)
COORDINATES, SAMPLES = Span(0, 4096), Span(-32768, 32767)

_ABSURD = 64.0  # learned layers were trained on values of about unit size
_FAINT = 1 / 16  # of their usual size; a large network is not worth a second run on values so unlike its own
_STEADY_DB = 40.0  # 10 dB above the default bar, which leaves room for the rounding of the ops themselves
_CHEAP_MACS = 1e9  # about a second on the emulator


class Sized(NamedTuple):
    feeds: Sample
    spans: Mapping[str, Span]  # what it was made up from


def plausible_sizes(graph: Graph, example: Sample, spans: Mapping[str, Span], fixed: Collection[str]) -> list[Sized]:
    """Samples like `example`, but with other sizes for the inputs that the graph squares, multiplies or sums.

    The `fixed` inputs keep their size.
    """
    raw = [x for x in graph.inputs if x.name not in (*spans, *fixed) and x.is_float and grows(x)]
    if not raw or any(y.is_a("FakeQuantize", "QuantizeLinear") for y in graph.order()):  # its scales fit one size
        return []
    has_images = any(colour_axis(x) is not None for x in raw)
    sizes = [SAMPLES, COORDINATES, PIXELS, *[FRACTIONS] * has_images, QUIET]
    is_costly = sum(map(macs, graph.order())) > _CHEAP_MACS
    front = _inputs_of_first_layers(graph)
    found: list[Sized] = []
    with contextlib.suppress(IndexError):  # no inputs could be made up that the model runs on
        usual = list(map(_peak, _values(graph, example, front)))
        for size in sizes:
            own = {str(x.name): Span(size.high / 64, size.high) if is_never_negative(x) else size for x in raw}
            feeds = made_up_inputs(graph, spans={**spans, **own})
            at_front = _values(graph, feeds, front)
            least = _FAINT if is_costly else 0
            if not all(least * peak <= _peak(value) <= max(_ABSURD, 4 * peak) for value, peak in zip(at_front, usual)):
                continue
            # Running only as far as the first layers rules a size out at little cost.
            if is_costly and front and not _is_steady(graph, feeds, list(own), front, at_front):
                continue
            outputs = _values(graph, feeds, graph.outputs)
            is_judged = is_costly and bool(front)
            if not is_judged and _saturated_logits(graph, feeds) - _saturated_logits(graph, example):
                continue
            if all(map(_fits, outputs)) and (is_judged or _is_steady(graph, feeds, list(own), graph.outputs, outputs)):
                found.insert(0, Sized(feeds, {**spans, **own}))
                if is_costly:  # the largest size is the one that overflows
                    break
    return found


def _inputs_of_first_layers(graph: Graph) -> list[Tensor]:
    """What the learned layers read that have no other such layer before them."""
    behind, found = set[Tensor](), dict[Tensor, None]()
    for y in graph.order():
        if not behind.isdisjoint(y.inputs):
            behind.add(y)
        elif is_learned(y):
            behind.add(y)
            found |= dict.fromkeys(x for x in y.inputs[:2] if not x.is_constant)
    return list(found)


def _saturated_logits(graph: Graph, feeds: Sample) -> set[Tensor]:
    """With logits beyond fp16, a Softmax or a gate only picks, and a model that wanted that would compare."""
    logits = [y.inputs[0] for y in graph.order() if y.is_a("Softmax", "Sigmoid", "Tanh")]
    return {x for x, value in zip(logits, _values(graph, feeds, logits)) if _peak(value) > FP16_MAX}


def _is_steady(graph: Graph, feeds: Sample, raw: list[str], ends: list[Tensor], values: list[Array]) -> bool:
    """No model is meant for inputs on whose last digits its results hang."""
    rng = np.random.default_rng(0)
    blurred = {name: feeds[name] * (1 + (rng.random(feeds[name].shape, np.float32) - 0.5) / 2**10) for name in raw}
    pairs = zip(values, _values(graph, feeds | blurred, ends))
    return all(snr_db(want, got) >= _STEADY_DB for want, got in pairs if want.dtype.kind == "f")


def _values(graph: Graph, feeds: Sample, ends: list[Tensor]) -> list[Array]:
    wanted = set(ends)
    found = {y: value for y, value in trace(graph, feeds, ends) if y in wanted}
    return [found[y] for y in ends]


def _peak(value: Array) -> float:
    return max(float(value.max()), -float(value.min()))


def _fits(output: Array) -> bool:
    """Whether a binary can give it out."""
    peak = _peak(output)
    if output.dtype.kind != "f":
        return peak < 2**31
    return peak == 0 or FP16_SMALLEST_NORMAL <= peak <= FP16_MAX
