"""What calibration learns of each tensor, and the ranges that are chosen from it."""

import math

import numpy as np

from qnnconv.errors import QnnconvError
from qnnconv.graph import Array, Graph, Tensor, Trait
from qnnconv.graph.interpret import trace
from qnnconv.samples.samples import Samples

BINS = 4096  # of a histogram: 16 for each code of 8 bits
MAX_COUNTED = 2**17  # values of one sample that go into a histogram
PERCENTILE = 99.99
# 16-bit ranges are this much wider, for values that calibration did not see. 65535 / (5 / 3) is a whole number,
# so a mask of zeros and ones is still held exactly.
HEADROOM = 5 / 3
FEW_VALUES = 256  # of a weighted sum, such as a regression's result. So few may have one sign by chance
UNSEEN_BY_SOFTMAX = 14.0  # a score this far below the best of its row weighs under a millionth

Range = tuple[float, float]


class Statistics:
    """An observer: a tensor's extremes and histogram. Its size does not depend on the number of samples."""

    def __init__(self) -> None:
        self.low = self.high = 0.0
        self.least_row_top = math.inf  # for a Softmax's input, the lowest of its rows' maxima
        self.samples = 0
        self.channel_sums: Array | float = 0.0  # of each sample's means, for a convolution's input
        self.channel_peaks: Array | float = 0.0
        self._is_sum = False
        self._reach = 0.0
        self._counts = np.zeros(BINS, np.int64)  # a histogram from -reach to reach

    def add(self, tensor: Tensor, value: Array) -> None:
        low, high = float(value.min()), float(value.max())
        if not math.isfinite(low + high):
            value = np.nan_to_num(value, posinf=1e30, neginf=-1e30)
            low, high = float(value.min()), float(value.max())
        self.low, self.high = min(self.low, low), max(self.high, high)
        self.samples += 1
        self._is_sum = _is_sum(tensor)
        self._count(value.ravel()[:: (value.size // MAX_COUNTED) | 1])  # an even step would miss whole channels
        readers = {reader.op for reader in tensor.readers}
        if "Softmax" in readers:
            self.least_row_top = min(self.least_row_top, float(value.max(-1).min()))
        if "Conv2d" in readers:
            rows = value.reshape(-1, value.shape[-1])
            self.channel_sums = self.channel_sums + rows.mean(0)
            self.channel_peaks = np.maximum(self.channel_peaks, np.abs(rows).max(0))

    def range(self, bits: int, method: str) -> Range:
        if bits > 8 and self._is_sum and self._counts.sum() < FEW_VALUES:
            return -(peak := max(-self.low, self.high) * HEADROOM), peak
        if method == "minmax" or bits > 8 or not self._reach:
            room = HEADROOM if bits > 8 else 1
            return self.low * room, self.high * room
        centres = (np.arange(BINS) + 0.5 - BINS / 2) * (2 * self._reach / BINS)
        if method == "percentile":
            shares = np.cumsum(self._counts) / self._counts.sum()
            low, high = centres[np.searchsorted(shares, [1 - PERCENTILE / 100, PERCENTILE / 100])]
            return max(min(low, 0), self.low), min(max(high, 0), self.high)
        seen = self._counts > 0
        values, weights = centres[seen], self._counts[seen] / self._counts.sum()
        shrinks = np.linspace(1, 0.2, 33)[:, None]
        lows, highs = self.low * shrinks, self.high * shrinks
        below, above = np.maximum(lows - values, 0) ** 2 @ weights, np.maximum(values - highs, 0) ** 2 @ weights
        errors = below[:, None] + above + ((highs.T - lows) / 255) ** 2 / 12  # clipping, then rounding
        best_low, best_high = np.unravel_index(errors.argmin(), errors.shape)
        return float(lows[best_low, 0]), float(highs[best_high, 0])

    def _count(self, values: Array) -> None:
        if not (largest := max(-self.low, self.high)):
            return
        self._reach = self._reach or largest
        while self._reach < largest:
            self._reach *= 2
            self._counts = np.pad(self._counts.reshape(-1, 2).sum(1), BINS // 4)
        places = (values * np.float64(BINS / 2 / self._reach) + BINS / 2).astype(np.intp).clip(0, BINS - 1)
        self._counts += np.bincount(places, minlength=BINS)


def _is_sum(x: Tensor) -> bool:
    """Whether it is a product's result, perhaps with something added."""
    x = x.before(Trait.RESHUFFLE)
    terms = x.inputs if x.is_a("Add", "Sub") else (x,)
    return any(term.before(Trait.RESHUFFLE).is_a(Trait.PRODUCT) for term in terms)


Seen = dict[Tensor, Statistics]


def observe(graph: Graph, samples: Samples) -> Seen:
    """Run the float graph on each calibration sample."""
    seen: Seen = {}
    try:
        for at in samples.calibrating:
            for tensor, value in trace(graph, samples.calibration[at]):
                if tensor.is_float:
                    seen.setdefault(tensor, Statistics()).add(tensor, value)
    except IndexError as error:
        raise QnnconvError(f"the model cannot run on the calibration data: {error}") from None
    return seen


def softmax_ranges(graph: Graph, seen: Seen) -> dict[Tensor, Range]:
    """The ranges of scores and masks, cut off where a Softmax can no longer tell a value from minus infinity."""
    lows: dict[Tensor, float] = {}

    def limit(x: Tensor, low: float) -> None:
        if x in seen and low < lows.get(x, math.inf):
            lows[x] = low
            if x.is_a(Trait.RESHUFFLE):
                limit(x.inputs[0], low)
            elif x.op == "Add":
                for term, other in (x.inputs, x.inputs[::-1]):
                    top = seen[other].high if other in seen else float(other.value.max())
                    limit(term, low - max(top, 0) * HEADROOM)

    for softmax in graph.order():
        if softmax.op == "Softmax" and (scores := softmax.inputs[0]) in seen:
            least_top = min(seen[scores].least_row_top * HEADROOM, 0)
            limit(scores, least_top - UNSEEN_BY_SOFTMAX / softmax.params.get("beta", 1))
    # A tensor that something else reads too needs its whole range.
    private = [x for x in lows if all(reader in lows or reader.op == "Softmax" for reader in x.readers)]
    return {x: (max(lows[x], seen[x].low * HEADROOM), seen[x].high * HEADROOM) for x in private}
