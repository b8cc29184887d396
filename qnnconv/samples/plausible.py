"""The sizes of input that a binary must be right for, where nothing tells which of them is meant."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from qnnconv.graph import Array, Graph, Tensor
from qnnconv.graph.cost import macs
from qnnconv.graph.interpret import output_values
from qnnconv.graph.types import FP16_MAX, FP16_SMALLEST_NORMAL
from qnnconv.samples.arrays import Sample
from qnnconv.samples.hints import Span
from qnnconv.samples.made_up import is_free, is_never_negative, made_up_inputs
from qnnconv.samples.signals import colour_axis
from qnnconv.samples.snr import snr_db
from qnnconv.samples.uses import grows, is_learned

QUIET, FRACTIONS, PIXELS = Span(-0.03, 0.03), Span(0, 1), Span(0, 255)
COORDINATES, SAMPLES = Span(0, 4096), Span(-32768, 32767)

_ABSURD = 64.0  # learned layers were trained on values of about unit size
_STEADY_DB = 40.0  # 10 dB above the default bar, which leaves room for the rounding of the ops themselves
_CHEAP_MACS = 1e9  # about a second on the emulator


class Sized(NamedTuple):
    feeds: Sample
    spans: Mapping[str, Span]  # what it was made up from


def plausible_sizes(graph: Graph, example: Sample, spans: Mapping[str, Span]) -> list[Sized]:
    """Samples like `example`, but with other sizes for the inputs that the graph squares, multiplies or sums."""
    raw = [x for x in graph.inputs if x.name not in spans and is_free(x) and grows(x)]
    if not raw:
        return []
    has_images = any(colour_axis(x) is not None for x in raw)
    sizes = [SAMPLES, COORDINATES, PIXELS, *[FRACTIONS] * has_images, QUIET]
    layers = {x for y in graph.order() if is_learned(y) for x in y.inputs[:2] if not x.is_constant}
    is_costly = sum(map(macs, graph.order())) > _CHEAP_MACS
    found: list[Sized] = []
    try:
        limits = {x: max(_ABSURD, 4 * peak) for x, peak in _run(graph, example, dict.fromkeys(layers, math.inf))[1]}
    except IndexError:
        return []
    for size in sizes:
        own = {str(x.name): Span(size.high / 64, size.high) if is_never_negative(x) else size for x in raw}
        feeds = made_up_inputs(graph, spans={**spans, **own})
        if _is_plausible(graph, feeds, list(own), limits):
            found.insert(0, Sized(feeds, {**spans, **own}))
            if is_costly:  # the largest size is the one that overflows
                break
    return found


class _Absurd(Exception):
    pass


def _is_plausible(graph: Graph, feeds: Sample, raw: list[str], limits: Mapping[Tensor, float]) -> bool:
    """No model is meant for inputs whose results no binary can give out, or that hang on the inputs' last digits."""
    rng = np.random.default_rng(0)
    try:
        outputs, _ = _run(graph, feeds, limits)
        if not all(map(_fits, outputs)):
            return False
        blurred = {name: feeds[name] * (1 + (rng.random(feeds[name].shape, np.float32) - 0.5) / 2**10) for name in raw}
        others, _ = _run(graph, feeds | blurred, {})
    except (IndexError, _Absurd):
        return False
    return all(snr_db(want, got) >= _STEADY_DB for want, got in zip(outputs, others) if want.dtype.kind == "f")


def _run(graph: Graph, feeds: Sample, limits: Mapping[Tensor, float]) -> tuple[list[Array], list[tuple[Tensor, float]]]:
    """The outputs, and the peak of each tensor that has a limit."""
    peaks: list[tuple[Tensor, float]] = []

    def watch(x: Tensor, value: Array) -> Array:
        if x in limits:
            peaks.append((x, max(float(value.max()), -float(value.min()))))
            if peaks[-1][1] > limits[x]:
                raise _Absurd
        return value

    return output_values(graph, feeds, watch), peaks


def _fits(output: Array) -> bool:
    peak = max(float(output.max()), -float(output.min()))
    if output.dtype.kind != "f":
        return peak < 2**31
    return peak == 0 or FP16_SMALLEST_NORMAL <= peak <= FP16_MAX
