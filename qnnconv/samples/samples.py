"""The inputs that one graph is checked and calibrated on."""

import functools
import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from qnnconv.graph import DType, Graph
from qnnconv.samples.arrays import Arrays, Port, Sample, ends_of
from qnnconv.samples.hints import Span
from qnnconv.samples.made_up import STYLES, likely_spans, made_up_inputs, told_spans
from qnnconv.samples.plausible import Sized, plausible_sizes
from qnnconv.samples.uses import grows

MAX_HELD_OUT = 4
HEADROOM = 0.5  # of the span of real samples, added at each end, since other inputs go a little further
_MAX_MEASURED = 32  # real samples that ranges are read from


class Samples:
    """They have the shapes and types of the graph's inputs as translated, whatever later stages do to those."""

    def __init__(
        self,
        graph: Graph,
        inputs: Arrays | None = None,
        calibration: Arrays | None = None,
        leader: "Samples | None" = None,
        input_ranges: Mapping[str, Sequence[float]] = {},
    ) -> None:
        self._ports = list(map(Port.of, graph.inputs))
        self._inputs = inputs
        self._calibration_source = calibration
        names = {port.name for port in self._ports}
        self.stated = {name: Span(*map(float, ends)) for name, ends in input_ranges.items() if name in names}
        self._spans: dict[str, Span] | None = None
        self._told: dict[str, Span] = {}
        self._likely: dict[str, Span] = {}
        self._fixed: set[str] = set()  # inputs whose size does not matter to the model's own formulas
        self._example: Sample | None = None
        self._others: list[Sized] | None = None
        self.leader = leader  # the samples of a graph whose ranges this one borrows
        self.learnt: dict[Hashable, Any] = {}  # what calibration found, so that a search need not find it again

    @property
    def has_inputs(self) -> bool:
        return self._inputs is not None

    @property
    def are_made_up(self) -> bool:
        return self._inputs is None and self._calibration_source is None

    @functools.cached_property
    def given(self) -> Sequence[Sample]:
        """Those of --inputs."""
        if self._inputs is None:
            return ()
        from qnnconv.samples.reading import GivenSamples

        return GivenSamples(self._inputs, self._ports)

    @functools.cached_property
    def calibration(self) -> Sequence[Sample]:
        if self._calibration_source is None:
            return ()
        from qnnconv.samples.calibration import Calibration

        return Calibration(self._calibration_source, self._ports)

    @property
    def calibrating(self) -> range:
        """Which calibration samples ranges may come from. With no --inputs, an eighth is held out to check on."""
        count = len(self.calibration)
        return range(count if self.has_inputs else count - min(math.ceil((count - 1) / 8), MAX_HELD_OUT))

    def read_hints(self, translated: Graph) -> None:
        """Note what the model's own formulas say of its inputs, before rewrites put others in their place."""
        if self.are_made_up:
            self._told, self._likely = told_spans(translated), likely_spans(translated)
            self._fixed = {str(x.name) for x in translated.inputs if not grows(x)}

    def example(self, graph: Graph) -> Sample:
        """The user's inputs, else a calibration sample, else inputs made up for the first graph that asks."""
        if self._example is None:
            if self._inputs is not None:
                self._example = self.given[0]
            elif self.calibration:
                self._example = self.calibration[len(self.calibration) - 1]
            else:
                self._example = made_up_inputs(graph, spans=self._usual_spans(graph))
        return self._example

    def spans(self, graph: Graph) -> dict[str, Span]:
        """As `ranges`, but for each feature where the graph's constants tell that much."""
        if self._spans is None:
            told = told_spans(graph) | self._told if self.are_made_up else self._measured()
            self._spans = told | self.stated
        return self._spans

    def ranges(self, graph: Graph) -> dict[str, tuple[float, float]]:
        """The least and greatest value of each input whose size something tells.

        That is --input-range, else real samples with some headroom, else the input's type or the graph's constants.
        """
        return {name: span.overall for name, span in self.spans(graph).items()}

    def plausible(self, graph: Graph) -> list[Sample]:
        """The user's inputs, or else made-up ones of every size that the binary must be right for, `example` first."""
        more = (self.given[at] for at in range(1, min(len(self.given), MAX_HELD_OUT)))
        return [self.example(graph), *more, *self._stretched(), *(each.feeds for each in self._other_sizes(graph))]

    def held_out(self, graph: Graph) -> Iterator[Sample]:
        """The inputs to measure a binary on."""
        if self.has_inputs or len(self.calibration) < 2:
            yield from self.plausible(graph)
        else:
            yield from (self.calibration[at] for at in range(len(self.calibrating), len(self.calibration)))

    def alternatives(self, graph: Graph, other_sizes: bool) -> Iterator[Sample]:
        """More made-up inputs: two other draws of each plausible size, or else ones of smaller sizes."""
        if other_sizes:
            return (made_up_inputs(graph, style, 0, self.spans(graph)) for style in STYLES[1:])
        sizes = [*(each.spans for each in reversed(self._other_sizes(graph))), self._usual_spans(graph)]
        return (made_up_inputs(graph, seed=seed, spans=spans) for seed in (1, 2) for spans in sizes)

    def _usual_spans(self, graph: Graph) -> dict[str, Span]:
        return self._likely | self.spans(graph)

    def _other_sizes(self, graph: Graph) -> list[Sized]:
        if self._others is None:
            self._others = []
            if self.are_made_up:
                self._others = plausible_sizes(graph, self.example(graph), self._usual_spans(graph), self._fixed)
        return self._others

    def _stretched(self) -> list[Sample]:
        """The user's first sample, scaled up to the stated ranges if it falls short of them."""
        if not (self.stated and self.has_inputs):
            return []
        sample, scaled = self.given[0], {}
        for name, ends in ends_of([sample]).items():
            if name in self.stated and sample[name].dtype.kind == "f" and any(ends):
                low, high = self.stated[name].overall
                if (factor := max(-low, high) / max(map(abs, ends))) > 1:
                    scaled[name] = (sample[name] * factor).clip(low, high)
        return [sample | scaled] if scaled else []

    def real_ends(self, graph: Graph) -> dict[str, tuple[float, float]]:
        """The least and greatest finite values that the binary is tried on because the user gave or stated them."""
        if self.are_made_up:
            return {name: span.overall for name, span in self.stated.items()}
        return ends_of(self.held_out(graph))

    def _measured(self) -> dict[str, Span]:
        sources = (self.given, self.calibration)
        ends = ends_of(source[at] for source in sources for at in range(min(len(source), _MAX_MEASURED)))
        return {port.name: _with_headroom(*ends[port.name], port.dtype) for port in self._ports if port.name in ends}


def _with_headroom(low: float, high: float, dtype: DType) -> Span:
    """Values that all have one sign keep it."""
    margin = HEADROOM * (high - low or abs(high))
    least, most = (np.iinfo(dtype).min, np.iinfo(dtype).max) if dtype.kind in "iu" else (-math.inf, math.inf)
    return Span(max(low - margin, 0 if low >= 0 else least), min(high + margin, 0 if high <= 0 else most))
