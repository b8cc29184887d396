"""Trying ways of quantizing a graph in numpy, which is far quicker than the emulator."""

from collections.abc import Callable, Mapping

import numpy as np

from qnnconv.graph import Graph, Tensor
from qnnconv.graph.cost import macs
from qnnconv.graph.interpret import interpret
from qnnconv.options import Precision
from qnnconv.passes.quantize.placement import assign
from qnnconv.passes.quantize.statistics import Statistics
from qnnconv.samples.samples import Samples

MAX_SAMPLES = 4
MACS_PER_TRIAL = 20e9


class Simulation:
    def __init__(self, graph: Graph, seen: Mapping[Tensor, Statistics], samples: Samples) -> None:
        self.graph, self.seen = graph, seen
        spread = samples.calibrating[:: max(len(samples.calibration) // 8, 1)]
        count = int(np.clip(MACS_PER_TRIAL // (sum(map(macs, graph.order())) + 1), 1, min(MAX_SAMPLES, len(spread))))
        self._samples = [samples.calibration[spread[index * len(spread) // count]] for index in range(count)]
        self._exact = [interpret(graph, sample) for sample in self._samples]

    def noise(self, precision_of: Callable[[Tensor], Precision], method: str, correct_biases: bool) -> float:
        """The worst output's noise, as a share of its signal's power."""
        trial, twins = self.graph.copy()
        originals = {twin: tensor for tensor, twin in twins.items()}
        seen = {twins[x]: statistics for x, statistics in self.seen.items() if x in twins}
        assign(trial, seen, lambda twin: precision_of(originals[twin]), method, correct_biases)
        results = [interpret(trial, sample) for sample in self._samples]
        shares = [0.0]
        for name in (str(y.name) for y in trial.outputs if y.is_float):
            want, got = (
                np.nan_to_num([each[name] for each in runs]).astype(np.float64) for runs in (self._exact, results)
            )
            shares.append(float(np.square(got - want).sum() / (np.square(want).sum() + 1e-30)))
        return max(shares)
