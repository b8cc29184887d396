"""Finding the ops at which digits cancel, and computing what feeds them in two fp16 halves."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from enum import Flag, auto

import numpy as np

from qnnconv.graph import Array, Graph, Tensor, Trait
from qnnconv.graph.cost import macs
from qnnconv.graph.integers import EXACT_IN_FP16, is_integer
from qnnconv.graph.interpret import evaluate, output_values, trace
from qnnconv.graph.types import INT32
from qnnconv.graph.wide_inputs import is_wide_input
from qnnconv.passes.fp16.halves import IGNORE_A_SHIFT, Halves, can_halve, rounded
from qnnconv.passes.fp16.input_digits import Reading, input_halves, integer_halves
from qnnconv.passes.fp16.regions import can_scale, in_halves
from qnnconv.passes.plan import Plan
from qnnconv.samples.arrays import Sample
from qnnconv.samples.clusters import clusters
from qnnconv.samples.hints import span_of
from qnnconv.samples.samples import Samples
from qnnconv.samples.scoring import Scorer
from qnnconv.samples.uses import is_learned, weights_of

MARGIN_DB = 24.0  # above --min-snr; at the default, no single value is then off by more than 0.5% of the peak
WORTHWHILE_DB = 6.0  # one more bit
_LOST = 2.0**-6  # the relative error of a value that has lost half of fp16's bits
_MANY = 0.1  # of the values; a sum of unrelated numbers loses that much in about 2% of them
_NOISY = 2.0**-8  # the relative error of a whole channel, eight times what rounding alone could leave
_LEAST_CHANNEL = 16  # values; in a costly graph, fewer could be a chance that is not worth a simulation
_CHEAP = 2**24  # values and multiply-adds; a graph of fewer is simulated in some milliseconds
_SMALL_INPUT = 2**12  # values, for which more windows cost little
_MAX_FILTER = 2**12  # weights; more are taken for a learned layer's without being read
_FLAT_IMAGE, _FLAT_SERIES = 2.0**-4, 2.0**-9  # the contrast of a wall, and a few seconds of an hour
_WINDOWS = (1, 4, 16)  # tried in turn; each step gives two more bits

Readings = Mapping[str, Sequence[Reading]]  # for each input that is read with more than fp16's digits


class _Holds(Flag):
    """What a tensor is made of, as far back as it could be computed in halves."""

    INPUT = auto()
    OTHER = auto()  # the result of an op that has no form in halves
    LAYER = auto()
    RUNNING_SUM = auto()
    SUM = auto()
    PRODUCT = auto()  # of two computed tensors
    DOT = auto()


def prevent_cancellation(graph: Graph, plan: Plan, samples: Samples) -> None:
    """Where the outputs gain by it. Most graphs have no op that could need it, and are not run."""
    order = graph.order()
    is_cheap = sum(y.size + macs(y) for y in order if y.inputs) <= _CHEAP
    holds: dict[Tensor, _Holds] = {}
    for y in order:
        holds[y] = _contents(y, holds, is_cheap)
    if suspects := [y for y in order if _may_cancel(y, holds)]:
        with contextlib.suppress(IndexError), np.errstate(all="ignore"):  # made-up indices may be out of range
            _Search(graph, plan, samples, holds).run(suspects, is_cheap)


def _contents(y: Tensor, holds: Mapping[Tensor, _Holds], through_layers: bool) -> _Holds:
    if y.is_constant or not y.is_float:
        return _Holds(0)
    if y.op == "CastIn" or _is_wide_integer(y):
        return _Holds.INPUT
    computed = [x for x in y.inputs if x.is_float and not x.is_constant]
    found = _Holds(sum({flag.value for x in computed for flag in holds[x]}))
    if not can_halve(y) or (_is_layer(y) and (not through_layers or found & ~_Holds.INPUT)):
        return _Holds.OTHER
    if y.op == "CumSum":
        return found | _Holds.RUNNING_SUM
    if len(computed) == 2 and y.op in ("Mul", "MatMul"):
        return found | (_Holds.PRODUCT if y.op == "Mul" else _Holds.DOT | _Holds.SUM)
    if y.is_a(Trait.PRODUCT, Trait.AVERAGES, "ReduceSum"):
        return found | (_Holds.LAYER if _is_layer(y) else _Holds.SUM)
    return found


def _is_layer(y: Tensor) -> bool:
    return (weights := weights_of(y)) is not None and (weights.size > _MAX_FILTER or is_learned(y))


def _is_wide_integer(y: Tensor) -> bool:
    return y.op == "Cast" and y.is_float and is_integer(y.inputs[0].dtype) and y.inputs[0].dtype.itemsize > 1


def _may_cancel(y: Tensor, holds: Mapping[Tensor, _Holds]) -> bool:
    """Ops on the raw inputs may. Further in, only differences of running sums and of second moments are looked at."""
    sides = [holds[x] for x in y.inputs if x.is_float and not x.is_constant]
    sums = y.is_a("Add", "Sub", "Conv2d", "MatMul", "ReduceSum", "ReduceMean") and holds[y] != _Holds.OTHER
    if not (sides and ((sums and y.is_float) or y.is_a(Trait.COMPARISON, "Log", *IGNORE_A_SHIFT))):
        return False
    if not any(_Holds.OTHER in side for side in sides):
        return True
    if y.op not in ("Add", "Sub") or len(sides) < 2:
        return False
    return _Holds.RUNNING_SUM in sides[0] & sides[1] or _is_covariance(y, holds)


def _is_covariance(y: Tensor, holds: Mapping[Tensor, _Holds]) -> bool:
    """Such as blur(x²) - blur(x)², or a squared distance that is multiplied out."""
    are_moments = all(_Holds.SUM in holds[x] and holds[x] & (_Holds.PRODUCT | _Holds.DOT) for x in y.inputs)
    return y.op in ("Add", "Sub") and are_moments and _Holds.PRODUCT in holds[y]


def _flattened(x: Array, contrast: float) -> Array:
    """The same pattern, just below its highest value."""
    return x.max() - abs(x.max()) * contrast * (x.max() - x) / (np.ptp(x) or 1) if x.dtype.kind == "f" else x


def _with_fp16_digits(y: Tensor, inputs: list[Array]) -> Array:
    """An op's value if its operands have fp16's digits. Their range is left to the overflow check."""
    is_exact = not y.inputs or y.inputs[0].op == "Input" or (y.op == "Cast" and y.inputs[0].op == "CastIn")
    return evaluate(y, inputs if is_exact else [rounded(v) if x.is_float else v for x, v in zip(y.inputs, inputs)])


def _cancels(y: Tensor, exact: Array, found: Array, least_channel: int) -> bool:
    if not y.is_float:
        return bool((exact != found).any())
    errors, sizes = np.nan_to_num(np.abs(found - exact), posinf=0), np.nan_to_num(np.abs(exact), posinf=0)
    if y.op == "Softmax":  # the errors of tiny probabilities do not count
        sizes = sizes + sizes.mean()
    if (errors > _LOST * sizes).mean() >= _MANY:
        return True
    varying = [
        axis for x in y.inputs if x.is_constant and x.rank == y.rank for axis in range(y.rank) if x.shape[axis] > 1
    ]
    channels = {y.rank - 1} if y.is_a(Trait.PRODUCT) or not varying else set(varying)
    within = tuple(axis for axis in range(y.rank) if axis not in channels)
    noise, signal = errors.sum(within), sizes.sum(within)
    return y.size >= least_channel * noise.size and bool((noise > _NOISY * signal).any())


class _Search:
    def __init__(self, graph: Graph, plan: Plan, samples: Samples, holds: Mapping[Tensor, _Holds]) -> None:
        self.graph, self.plan, self.samples, self.holds = graph, plan, samples, holds
        self.feeds = samples.plausible(graph)
        self.at_any_size = len(self.feeds) > 1
        self.inside = {y for y in holds if can_halve(y) and (_Holds.LAYER in holds[y] or not _is_layer(y))}
        self.peaks: dict[Tensor, float] = {}  # of the integers that become floats
        self.places: list[Tensor] = []

    def run(self, suspects: list[Tensor], is_cheap: bool) -> None:
        found = {
            y for feeds in self.feeds for y in self._cancelling(suspects, feeds, 1 if is_cheap else _LEAST_CHANNEL)
        }
        for ends, feeds in self._flat_samples(suspects) if self.samples.are_made_up else ():
            if ends:
                self.feeds.append(feeds)
                found.update(self._cancelling(ends, feeds, 1))
        self.places = [y for y in suspects if y in found and self._stays_in_range(y)]
        if not self.places:
            return
        scorer, expected = Scorer(self.graph), [output_values(self.graph, feeds) for feeds in self.feeds]

        def scores(trial: Graph) -> Array:
            runs = ([_outputs_with_fp16_digits(trial, feeds)] for feeds in self.feeds)
            by_sample = [scorer.scores([want], got) for want, got in zip(expected, runs)]
            return np.minimum([[each.worst_db for each in row] for row in by_sample], self.plan.min_snr + MARGIN_DB)

        best, chosen = scores(self.graph), None
        for readings in self._choices():
            if best.min() >= self.plan.min_snr + MARGIN_DB:
                break
            trial, clones = self.graph.copy()
            self._compensate(trial, clones, readings)
            tried = scores(trial)
            gains = (tried - best)[best < self.plan.min_snr + MARGIN_DB]
            if gains.max() >= WORTHWHILE_DB or (chosen is not None and tried.min() > best.min() + 1):
                best, chosen = tried, readings
        if chosen is not None:
            self.graph.notes.append(self._note(chosen))
            self._compensate(self.graph, {y: y for y in self.holds}, chosen)
            self.graph.rewrites["prevent_cancellation"] += len(self.places)

    def _stays_in_range(self, y: Tensor) -> bool:
        """Otherwise each of its many ops would have to be scaled at run time, which makes thousands."""
        grows = self.at_any_size and self.holds[y] & (_Holds.PRODUCT | _Holds.DOT)
        return not grows or can_scale(y, self.inside)

    def _flat_samples(self, suspects: list[Tensor]) -> Iterator[tuple[list[Tensor], Sample]]:
        """Made-up values vary too much to show what happens on a clear sky, or to times that are close together."""
        example, blurred = self.feeds[0], _Holds.INPUT | _Holds.SUM | _Holds.PRODUCT
        differences = [y for y in suspects if y.op == "Sub" and not any(x.is_constant for x in y.inputs)]
        if variances := [y for y in differences if self.holds[y] == blurred and _is_covariance(y, self.holds)]:
            yield variances, {name: _flattened(x, _FLAT_IMAGE) for name, x in example.items()}
        if series := [name for name in self.samples.stated if example[name].size <= _SMALL_INPUT]:
            norms = [y for y in suspects if y.is_a("LayerNorm", "GroupNorm")]
            yield differences + norms, {**example, **{name: _flattened(example[name], _FLAT_SERIES) for name in series}}

    def _cancelling(self, suspects: list[Tensor], feeds: Sample, least_channel: int) -> list[Tensor]:
        found, wanted = [], set(suspects)

        def compute(y: Tensor, inputs: list[Array]) -> Array:
            exact = evaluate(y, inputs)
            if _is_wide_integer(y):
                self.peaks[y] = max(self.peaks.get(y, 0), float(np.abs(exact).max()))
            if y in wanted and _cancels(y, exact, _with_fp16_digits(y, inputs), least_channel):
                found.append(y)
            return exact

        for _ in trace(self.graph, feeds, suspects, compute=compute):
            pass
        return found

    def _choices(self) -> Iterator[Readings]:
        """Ways to read the inputs, from the cheapest to the most precise."""
        yield {}
        ranges = self.samples.ranges(self.graph)
        ports = [x.inputs[0] for x in self.graph.order(self.places) if is_wide_input(x) and x.inputs[0].name in ranges]
        if not ports or self.plan.io_type != "model":
            return
        narrow = {x: clusters((feeds[str(x.name)] for feeds in self.feeds), span_of(x)) for x in ports}
        for windows in _WINDOWS:
            yield {str(x.name): self._readings(x, ranges[str(x.name)], narrow[x], windows) for x in ports}

    def _readings(
        self, port: Tensor, whole: tuple[float, float], narrow: list[tuple[float, float]], windows: int
    ) -> list[Reading]:
        low, high = whole
        readings = [Reading(*cluster, min(windows, _WINDOWS[1])) for cluster in narrow]
        is_told = self.samples.are_made_up or port.name in self.samples.stated or (narrow and span_of(port))
        if not is_told and port.size <= _SMALL_INPUT:
            # A few samples do not show how far real values go, so all from zero to beyond them are read.
            return [*readings, Reading(min(1.25 * low, 0), max(1.25 * high, 0), _WINDOWS[-1])]
        is_covered = any(start <= low and high <= stop for start, stop in narrow) or (narrow and windows == 1)
        margin = (high - low) / 64  # the ends themselves must be inside
        return readings if is_covered or not margin else [*readings, Reading(low - margin, high + margin, windows)]

    def _compensate(self, graph: Graph, clones: Mapping[Tensor, Tensor], readings: Readings) -> None:
        inside = {clones[y] for y in self.inside}
        peaks = {clones[y]: peak for y, peak in self.peaks.items()}
        ranges = self.samples.ranges(self.graph)

        def read(x: Tensor) -> Halves:
            if is_wide_input(x) and (name := str(x.inputs[0].name)) in readings:
                return input_halves(x, max(map(abs, ranges[name])), readings[name])
            if peaks.get(x, 0) > EXACT_IN_FP16:
                return integer_halves(x.inputs[0].cast(INT32), 2 * peaks[x])
            return Halves.of(x)

        # The last comes first, so that each region is still the model's own. It may leave earlier ones unread.
        for y in (clones[y] for y in reversed(self.places)):
            if readers := list(y.readers):
                with graph.at(y.origin):
                    result = in_halves(y, inside, read, self.at_any_size)
                if result is not y:
                    graph.replace(y, result, readers)
                graph.prune()

    def _note(self, readings: Readings) -> str:
        names = list(dict.fromkeys(y.origin.node for y in self.places if y.origin))
        note = f"digits cancel at {', '.join(map(repr, names[:3]))}{' and others' * (len(names) > 3)}"
        note += ", so what leads there is computed in two fp16 halves"
        for name, each in readings.items():
            if each:
                low, high = min(reading.low for reading in each), max(reading.high for reading in each)
                note += f". {name!r} is read with more digits for values within {low:.6g} to {high:.6g}"
        return note


def _outputs_with_fp16_digits(graph: Graph, feeds: Sample) -> list[Array]:
    values = {y: value for y, value in trace(graph, feeds, compute=_with_fp16_digits) if y.name is not None}
    return [values[y] for y in graph.outputs]
