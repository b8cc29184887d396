"""Trying ways of quantizing a graph in numpy, which is far quicker than the emulator."""

from collections.abc import Callable

import numpy as np

from qnnconv.graph import Graph, Tensor
from qnnconv.graph.cost import macs
from qnnconv.graph.interpret import interpret
from qnnconv.options import Precision
from qnnconv.passes.quantize.placement import insert_qdq
from qnnconv.passes.quantize.statistics import Seen
from qnnconv.samples.samples import Samples

# These bound the time of a trial, as a search runs dozens. At least one sample runs, however large the model.
MAX_SAMPLES = 4
MACS_PER_TRIAL = 20e9


class Simulation:
    def __init__(self, graph: Graph, seen: Seen, samples: Samples) -> None:
        self.graph, self.seen = graph, seen
        spread = samples.calibrating[:: max(len(samples.calibration) // 8, 1)]
        count = int(np.clip(MACS_PER_TRIAL // (sum(map(macs, graph.order())) + 1), 1, min(MAX_SAMPLES, len(spread))))
        self._samples = [samples.calibration[spread[index * len(spread) // count]] for index in range(count)]
        self._exact = [interpret(graph, sample) for sample in self._samples]

    def noise(self, precision_of: Callable[[Tensor], Precision], method: str) -> float:
        """The worst output's noise, as a share of its signal's power."""
        trial, clones = self.graph.copy()
        originals = {clone: tensor for tensor, clone in clones.items()}
        seen = {clones[x]: statistics for x, statistics in self.seen.items() if x in clones}
        insert_qdq(trial, seen, lambda y: precision_of(originals[y]), method, correct_biases=True)
        results = [interpret(trial, sample) for sample in self._samples]
        shares = [0.0]
        for name in (str(y.name) for y in trial.outputs if y.is_float):
            want = np.nan_to_num([each[name] for each in self._exact]).astype(np.float64)
            got = np.nan_to_num([each[name] for each in results]).astype(np.float64)
            shares.append(float(np.square(got - want).sum() / (np.square(want).sum() + 1e-30)))
        return max(shares)
