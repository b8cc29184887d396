"""The inputs that one graph is checked and calibrated on."""

import functools
import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any

from qnnconv.graph import Array, Graph
from qnnconv.samples.arrays import Arrays, Port, Sample, fit_inputs, read_arrays
from qnnconv.samples.made_up import STYLES, made_up_inputs

MAX_HELD_OUT = 4


class Samples:
    """They have the shapes and types of the graph's inputs as translated, whatever later stages do to those."""

    def __init__(
        self,
        graph: Graph,
        inputs: Arrays | None = None,
        calibration: Arrays | Sequence[Mapping[str, Array]] | None = None,
        leader: "Samples | None" = None,
    ) -> None:
        self._ports = list(map(Port.of, graph.inputs))
        self._inputs = inputs
        self._calibration_source = calibration
        self._example: Sample | None = None
        self.leader = leader  # the samples of a graph whose ranges this one borrows
        self.learnt: dict[Hashable, Any] = {}  # what calibration found, so that a search need not find it again

    @property
    def has_inputs(self) -> bool:
        return self._inputs is not None

    @property
    def are_made_up(self) -> bool:
        return self._inputs is None and self._calibration_source is None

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

    def example(self, graph: Graph) -> Sample:
        """The user's inputs, else a calibration sample, else inputs made up for the first graph that asks."""
        if self._example is None:
            if self._inputs is not None:
                given, needed = read_arrays(self._inputs), {port.name for port in self._ports}
                # A cut graph, --constant and empty tensors leave some of the model's inputs unused.
                used = {name: given[name] for name in needed} if needed <= set(given) else given
                self._example = fit_inputs(self._ports, used)
            else:
                self._example = (
                    self.calibration[len(self.calibration) - 1] if self.calibration else made_up_inputs(graph)
                )
        return self._example

    def held_out(self, graph: Graph) -> Iterator[Sample]:
        """The inputs to measure a binary on."""
        if self.has_inputs or len(self.calibration) < 2:
            yield self.example(graph)
        else:
            yield from (self.calibration[at] for at in range(len(self.calibrating), len(self.calibration)))

    def alternatives(self, graph: Graph, other_sizes: bool) -> Iterator[Sample]:
        """More made-up inputs: two other draws like the example, or else one of each other size."""
        choices = [(style, 0) for style in STYLES[1:]] if other_sizes else [(STYLES[0], 1), (STYLES[0], 2)]
        return (made_up_inputs(graph, style, seed) for style, seed in choices)
