"""Scoring a graph's outputs against the right ones. Large pieces and channels cannot hide small ones."""

import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from qnnconv.graph import Array, Graph, Tensor, Trait
from qnnconv.graph.interpret import trace
from qnnconv.samples.pieces import Layout, channel_gains, layout_of
from qnnconv.samples.snr import EXACT, decibels, errors_of

WRONG_NUMBER_DB = 20.0  # the best that ids, indices or bools can score if any one of them is wrong
QUIET_CHANNEL = 0.03  # a channel is taken to have at least this share of its piece's power, as ReLU leaves some idle
FEW_VALUES = 4  # so few may all be near zero by chance, and are then held against what their layer usually gives
SPIKE_DB = 8.0  # added to the peak over the largest error, so that at 30 dB no value is off by 8% of the peak
_ALL_ZEROS = 2.0**-5  # what errors are held against where there is nothing else; 30 dB below is fp16's step at 1
_BLOCK = 2**20


class Score(NamedTuple):
    snr_db: float  # of the worst piece or channel
    spike_db: float  # of the worst single value; a few wrong ones hardly show in an SNR

    @property
    def worst_db(self) -> float:
        return min(self)


class Scorer:
    """For the outputs of one canonical graph, which must not be rewritten afterwards."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._usual_powers: dict[Tensor, float] = {}

    @functools.cached_property
    def _layouts(self) -> list[Layout | None]:
        return [layout_of(y) if _is_measured(y) else None for y in self._graph.outputs]

    def scores(self, expected: Sequence[Sequence[Array]], got: Sequence[Sequence[Array]]) -> list[Score]:
        """One for each output. Both arguments hold the outputs of one or more samples."""
        pairs = [list(zip(want, have)) for want, have in zip(zip(*expected), zip(*got))]
        return [
            _of_whole_numbers(runs) if layout is None else self._of_measures(layout, runs)
            for layout, runs in zip(self._layouts, pairs)
        ]

    def learn_sizes(self, feeds: Mapping[str, Array]) -> None:
        """Find how large the last layers' results usually are. It takes a run, and matters only to tiny pieces."""
        layouts = [(y, layout) for y, layout in zip(self._graph.outputs, self._layouts) if layout]
        sources = {p.source for y, layout in layouts for p in layout.pieces if min(y.size, p.source.size) < 64}
        layers = [y for y in sources - self._usual_powers.keys() if y.is_a(Trait.PRODUCT)]
        for x, value in trace(self._graph, feeds, [y.inputs[0] for y in layers]):
            for y in layers:
                if y.inputs[0] is x and (gains := channel_gains(y)) is not None:
                    self._usual_powers[y] = float(np.square(value, dtype=np.float64).mean() * gains.max() ** 2)

    def _of_measures(self, layout: Layout, runs: Sequence[tuple[Array, Array]]) -> Score:
        sums = _Sums(layout.pieces[-1].channels.stop)
        for want, have in runs:
            sums.add(layout, want, have)
        ratios, spikes = [EXACT], [EXACT]
        for piece in layout.pieces:
            own = slice(piece.channels.start, piece.channels.stop)
            if not (count := sums.counts[own].sum()):
                continue
            usual = (
                0 if piece.least_size else self._usual_powers.get(piece.source, 0) * FEW_VALUES / (count + FEW_VALUES)
            )
            floor = piece.least_size**2 + usual * sums.scales[own].sum() / count
            power = sums.signal[own].sum() / count + floor or _ALL_ZEROS**2
            ratios.append(decibels(power, sums.noise[own].sum() / count))
            ratios += _channel_ratios(sums, own, piece.least_size**2 + usual)
            spikes.append(decibels(max(sums.peaks[own].max() ** 2, power), sums.spikes[own].max() ** 2) + SPIKE_DB)
        ratios.append(decibels(_ALL_ZEROS**2 * sums.counts[0] + sums.signal.sum(), sums.noise[0]))  # padding
        return Score(round(min(ratios), 1), min(spikes))


class _Sums:
    """By channel. `even_` sums are of values divided by their scale, which makes a piece's channels alike."""

    def __init__(self, channels: int) -> None:
        self.counts, self.scales, self.signal, self.noise = np.zeros((4, channels))
        self.even_signal, self.even_noise, self.peaks, self.spikes = np.zeros((4, channels))

    def add(self, layout: Layout, expected: Array, got: Array) -> None:
        arrays = (layout.channels, layout.scales, *(x.reshape(layout.channels.shape) for x in (expected, got)))
        flags: Any = ("external_loop", "buffered", "zerosize_ok")
        blocks = np.nditer(arrays, flags, op_dtypes=(np.intp, *[np.float64] * 3), casting="unsafe", buffersize=_BLOCK)
        for channels, scales, want, have in blocks:
            sizes, errors = errors_of(want, have)
            np.maximum.at(self.peaks, channels, sizes)
            np.maximum.at(self.spikes, channels, errors)
            scales, sizes, errors = np.square(scales), np.square(sizes), np.square(errors)
            totals = (self.counts, self.scales, self.signal, self.noise, self.even_signal, self.even_noise)
            for total, weights in zip(totals, (None, scales, sizes, errors, sizes / scales, errors / scales)):
                total += np.bincount(channels, weights, len(total))


def _channel_ratios(sums: _Sums, own: slice, floor: float) -> Iterator[float]:
    """The worst of many channels is bound to lie below their mean, so it is allowed 5 dB for each tenfold of them."""
    present = sums.counts[own] > 0
    counts = sums.counts[own][present]
    signal, noise = (total[own][present] / counts for total in (sums.even_signal, sums.even_noise))
    if len(counts) > 1 and signal.any():
        powers = signal + signal.mean() * (QUIET_CHANNEL + FEW_VALUES / (counts + FEW_VALUES)) + floor
        yield decibels(1, float((noise / powers).max())) + 5 * math.log10(len(counts))


def _is_measured(output: Tensor) -> bool:
    """Floats are, and so are whole numbers that are floats rounded, such as pixels and quantized codes."""
    x = output
    while x.inputs and not x.is_real and x.dtype.kind != "b" and x.is_a(Trait.SELECTS, Trait.CAST):
        x = x.inputs[0]
    return x.is_real or x.is_a("QuantizeLinear", "DynamicQuantizeLinear")


def _of_whole_numbers(runs: Sequence[tuple[Array, Array]]) -> Score:
    wrong = sum(int(np.count_nonzero(want.ravel() != have.ravel())) for want, have in runs)
    ratio = min(decibels(sum(want.size for want, _ in runs), wrong), WRONG_NUMBER_DB) if wrong else EXACT
    return Score(ratio, ratio)
