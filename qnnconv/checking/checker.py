"""The check of one graph in a binary. It takes three values of each output:

    reference   the user's model in float32, on the CPU
    simulation  our final graph in numpy, with the chip's arithmetic
    emulator    the binary

Mostly the emulator agrees with the reference, and that is all. If not, the simulation tells whose fault it is.
"""

import functools
from collections.abc import Hashable, Sequence
from concurrent.futures import Future
from enum import Enum, auto
from pathlib import Path
from typing import NamedTuple

import numpy as np

from qnnconv.checking.emulation import ScoreOutputs, Trial, is_explained, replayed, run_binary
from qnnconv.checking.excerpts import Excerpt, distinct_blocks, ops_of, runs_quickly
from qnnconv.checking.subject import Case, Outputs, Subject
from qnnconv.errors import QnnconvError, SdkError, SdkKilled
from qnnconv.graph import Array, Graph, Tensor, Trait
from qnnconv.graph.decisions import is_decision
from qnnconv.graph.interpret import evaluate, trace
from qnnconv.graph.simulation import Arithmetic, Run, simulate
from qnnconv.options import DEFAULT_MIN_SNR
from qnnconv.passes.legalize.io_format import from_binary
from qnnconv.passes.plan import Plan
from qnnconv.samples.arrays import Port, Sample
from qnnconv.samples.scoring import Score, Scorer
from qnnconv.samples.snr import snr_db
from qnnconv.sdk.toolchain import Toolchain

RUINED_DB = 6.0  # the least that quantizing may leave; the noise is then half as large as the signal
OWN_NOISE_MARGIN_DB = 6.0  # by which a model that comes quantized may fall below what its own rounding explains
SOUND_DB = 40.0  # two float32 runs agree better than this, though rewrites approximate Erf and the like
_ROUNDS_TO_CODES = ("FakeQuantize", "QuantizeLinear", "DynamicQuantizeLinear")


class Extent(Enum):
    """How much of the binary the emulator runs."""

    WHOLE = auto()
    BLOCKS = auto()  # each distinct block once; the simulation stands in for the whole
    NOTHING = auto()


class Fault(Enum):
    MISCOMPILED = auto()  # the emulator differs from the simulation
    UNSOUND = auto()  # our graph differs from the model even in float32
    INACCURATE = auto()  # fp16 or the codes are too coarse


class Verdict(NamedTuple):
    fault: Fault | None
    snr_db: list[float]  # of each output's worst piece or channel
    bars_db: list[float]
    trial: Trial  # what shows the fault
    error: QnnconvError | None = None  # if the SDK crashed or refused


class Checker:
    def __init__(self, subject: Subject, canonical: Graph, toolchain: Toolchain) -> None:
        """`canonical` is a copy of the graph after its first stage."""
        self.subject, self.canonical, self._toolchain = subject, canonical, toolchain
        self._scorer = Scorer(canonical)
        self._feeds = list(subject.samples.held_out(canonical))
        self._cases: Future[list[Case]] | None = None
        self.checked_blocks: set[Hashable] = set()

    def start(self, feeds: Sample | None = None) -> "Future[list[Case]]":
        """Have the reference computed meanwhile. Given `feeds`, the check goes by those from now on."""
        if feeds is not None or self._cases is None:
            self._feeds = self._feeds if feeds is None else [feeds]
            self._cases = self.subject.start_cases(self._feeds)
        return self._cases

    @property
    def feeds(self) -> list[Sample]:
        """The inputs that the check goes by."""
        return self._feeds

    @property
    def cases(self) -> list[Case]:
        """Raises IndexError if the model cannot run on the inputs."""
        return self.start().result()

    def judge(self, final: Graph, plan: Plan, path: Path | None, extent: Extent, cases: Sequence[Case] = ()) -> Verdict:
        """By default over the held-out samples. The figures are the worst, and a fault is the first found."""
        trials = [Trial.of(final, feeds, plan) for feeds in [case.feeds for case in cases] or self._feeds]
        runs: list[Outputs | None] = [None] * len(trials)
        if extent is Extent.WHOLE and path is not None:
            # One run shows the SDK's faults. Made-up inputs of other sizes test the range, and a simulation can too.
            count = 1 if self.subject.samples.are_made_up and not runs_quickly(final) else len(trials)
            try:
                runs[:count] = run_binary(path, final, [trial.feeds for trial in trials[:count]], self._toolchain)
            except SdkKilled:
                raise
            except SdkError as error:
                simulate(final, trials[0].feeds, Arithmetic.EXACT)  # raises IndexError if the inputs are at fault
                simulated = self.judge(final, plan, None, Extent.NOTHING, cases)
                return simulated if simulated.fault else Verdict(Fault.MISCOMPILED, [], [], trials[0], error)
        verdicts = []
        for case, trial, got in zip(cases or self.cases, trials, runs):
            verdicts.append(self._judge_run(case, trial, got) if got else self._judge_simulation(case, trial, extent))
            if verdicts[-1].fault:
                return verdicts[-1]
        return verdicts[0]._replace(snr_db=[min(each) for each in zip(*(verdict.snr_db for verdict in verdicts))])

    def _judge_simulation(self, case: Case, trial: Trial, extent: Extent) -> Verdict:
        known = set(self.checked_blocks)
        blocks = Excerpt(trial.graph, distinct_blocks(trial.graph, known) if extent is Extent.BLOCKS else ())
        run = simulate(trial.graph, trial.feeds, Arithmetic.ROUNDED, [*trial.graph.outputs, *blocks.sources])
        if blocks.sources:
            excerpt = trial.excerpt(blocks, run.values)
            if (db := excerpt.fault_db(self._toolchain, DEFAULT_MIN_SNR)) is not None:
                return Verdict(Fault.MISCOMPILED, [db], [DEFAULT_MIN_SNR], excerpt)
            self.checked_blocks |= known
        return self._judge_run(case, trial, run.outputs(trial.graph), run)

    def _judge_run(self, case: Case, trial: Trial, got: Outputs, simulated: Run | None = None) -> Verdict:
        """`got` is from the emulator, or else from `simulated`."""
        graph, least = trial.graph, max(DEFAULT_MIN_SNR, self.subject.min_snr or 0)

        def score(want: Sequence[Array], have: Sequence[Array]) -> list[Score]:
            return self._score(self._as_in_model(trial, want), self._as_in_model(trial, have))

        def against_model(values: Sequence[Array]) -> list[Score]:
            return self._score(case.expected, self._as_in_model(trial, values))

        found = against_model(got)
        if all(each.worst_db >= least for each in found):
            return Verdict(None, [each.snr_db for each in found], [least] * len(found), trial)
        self._scorer.learn_sizes(case.feeds)
        found, bars = against_model(got), self._bars(case)
        chip = simulated or simulate(graph, trial.feeds, Arithmetic.CHIP)
        expected = against_model(chip.outputs(graph))
        is_sound = functools.cache(lambda: self._is_sound(case, trial))

        def verdict() -> Verdict:
            fault = None
            if not is_explained(found, expected, DEFAULT_MIN_SNR):
                fault = Fault.MISCOMPILED
            elif any(each.snr_db < bar for each, bar in zip(found, bars)):
                fault = Fault.INACCURATE
            return Verdict(fault, [each.snr_db for each in found], bars, trial)

        if verdict().fault and chip.decisions and is_sound():  # near ties may explain it
            decisions = chip.decisions if simulated else self._decisions(trial, got, score)
            if decisions is not None:
                found = replayed(trial, got, decisions, score)
                expected = replayed(trial, chip.outputs(graph), chip.decisions, score)
        if verdict().fault is Fault.INACCURATE and not is_sound():
            other = self._other_reference(case)
            if other is None:
                return verdict()._replace(fault=Fault.UNSOUND)
            case.expected[:] = other
            return self._judge_run(case, trial, got, simulated)
        return verdict()

    def _score(self, want: Sequence[Array], have: Sequence[Array]) -> list[Score]:
        if [np.size(x) for x in want] != [x.size for x in have]:
            return [Score(0, 0)] * len(have)
        return self._scorer.scores([want], [have])

    def _as_in_model(self, trial: Trial, values: Sequence[Array]) -> Outputs:
        ports = zip(values, map(Port.of, trial.graph.outputs), self.canonical.outputs)
        return [from_binary(value, port, trial.plan, y.is_float) for value, port, y in ports]

    @functools.cached_property
    def _comes_quantized(self) -> bool:
        return any(y.is_a(*_ROUNDS_TO_CODES) for y in self.subject.translated.order())

    def _bars(self, case: Case) -> list[float]:
        """The least SNR for each output. Two sound runs of a quantized model differ by about its own noise."""
        count, subject = len(case.expected), self.subject
        if subject.min_snr is not None or subject.quantizes:
            return [RUINED_DB if subject.min_snr is None else subject.min_snr] * count
        if not self._comes_quantized:
            return [DEFAULT_MIN_SNR] * count
        other_runs = [simulate(subject.translated, case.feeds, Arithmetic.ROUNDED).outputs(subject.translated)]
        if subject.samples.are_made_up:  # they may leave the calibrated ranges, where a fused op clips less
            other_runs.append(_unquantized_run(subject.translated, case.feeds))
        own = zip(*(self._score(case.expected, run) for run in other_runs))
        return [min(DEFAULT_MIN_SNR, *(each.snr_db - OWN_NOISE_MARGIN_DB for each in scores)) for scores in own]

    def _decisions(self, trial: Trial, got: Outputs, score: ScoreOutputs) -> dict[Tensor, Array] | None:
        """How the binary broke its ties. None if a second binary that shows them does not give the same outputs."""
        shown = {_behind(y): value for y, value in zip(trial.graph.outputs, got)}
        wanted = [y for y in ops_of(trial.graph) if is_decision(y)]
        if not all(y in shown for y in wanted):
            probe = Excerpt(trial.graph, set(ops_of(trial.graph)))
            try:
                values = dict(zip(probe.graph.outputs, trial.excerpt(probe).emulate(self._toolchain)))
            except QnnconvError:
                return None
            shown = {y: values[clone] for y, clone in probe.clones.items() if clone in values}
            if min(each.snr_db for each in score([shown[y] for y in trial.graph.outputs], got)) < DEFAULT_MIN_SNR:
                return None
        return {y: y.encoding.dequantize(shown[y]) if y.encoding else shown[y] for y in wanted}

    def _is_sound(self, case: Case, trial: Trial) -> bool:
        """Whether the final graph, run exactly, is the model. Quantized graphs are taken to be."""
        if self.subject.quantizes or self._comes_quantized:
            return True
        exact, before_jumps = _run_to_jumps(trial.graph, trial.feeds)
        if self._agrees(case.expected, self._as_in_model(trial, exact.outputs(trial.graph))):
            return True
        if rounded := {(y.origin, y.size): y for y in trial.graph.order() if y.op == "Rounded"}:
            # Fixed point tips near ties. The model must then give the same outputs if it rounds those alike.
            translated = self.subject.translated
            values = simulate(trial.graph, trial.feeds, Arithmetic.EXACT, rounded.values()).values
            jumps = filter(is_decision, translated.order())
            forced = {y: values[rounded[y.origin, y.size]] for y in jumps if (y.origin, y.size) in rounded}
            alike_run = simulate(translated, case.feeds, Arithmetic.EXACT, forced=forced)
            outputs = self._as_in_model(trial, exact.outputs(trial.graph))
            scores = self._score(alike_run.outputs(translated), outputs)
            if min(alike_run.regret_db, *(each.snr_db for each in scores)) >= DEFAULT_MIN_SNR:
                return True
        # Sound rewrites tip near ties too. Then what counts is that the values before the first jumps agree.
        original, original_before = _run_to_jumps(self.subject.translated, case.feeds)
        alike = {(y.origin, y.op, y.size): y for y in exact.decisions}
        pairs = [(y, alike[key]) for y in original.decisions if (key := (y.origin, y.op, y.size)) in alike]
        differing = [
            (a, b) for a, b in pairs if not np.array_equal(original.decisions[a].flat, exact.decisions[b].flat)
        ]
        if not differing:
            return False
        want, have = original_before[differing[0][0]], before_jumps[differing[0][1]]
        return want.size == have.size and snr_db(want, have) >= SOUND_DB

    def _other_reference(self, case: Case) -> Outputs | None:
        """Our own translation's outputs, if they differ from the reference and yet are right."""
        translated = self.subject.translated
        ours = simulate(translated, case.feeds, Arithmetic.EXACT)
        if self._agrees(case.expected, outputs := ours.outputs(translated)):
            return None
        if any(y.is_a(Trait.SEARCH) for y in ours.decisions):  # even two runs in float32 may break a tie differently
            return outputs
        second = self.subject.second_opinion(case.feeds)  # ONNX Runtime departs from the standard in a few ops
        return outputs if second and self._agrees(second, outputs) else None

    def _agrees(self, want: Sequence[Array], have: Sequence[Array]) -> bool:
        return all(each.snr_db >= SOUND_DB for each in self._score(want, have))


def _behind(output: Tensor) -> Tensor:
    """The op whose whole numbers an output shows, in their own order."""
    while output.inputs and output.is_a("Reshape", Trait.CAST) and not is_decision(output):
        output = output.inputs[0]
    return output


def _unquantized_run(graph: Graph, feeds: dict[str, Array]) -> Outputs:
    """Activations are neither rounded nor clipped, except at zero, where an encoding may stand for a Relu."""

    def compute(y: Tensor, inputs: list[Array]) -> Array:
        value = evaluate(y, inputs)
        return np.where(value == 0, value, inputs[0]) if y.op == "FakeQuantize" else value

    found = {y: value for y, value in trace(graph, feeds, compute=compute) if y in graph.outputs}
    return [found[y] for y in graph.outputs]


def _run_to_jumps(graph: Graph, feeds: dict[str, Array]) -> tuple[Run, dict[Tensor, Array]]:
    """An exact run, and what each jump reads, sorted so that its layout does not matter."""
    before: dict[Tensor, Array] = {}

    def see(x: Tensor, value: Array) -> None:
        for y in filter(is_decision, x.readers):
            if x is next(each for each in y.inputs if not each.is_constant):
                before[y] = np.sort(value, None)

    return simulate(graph, feeds, Arithmetic.EXACT, see=see), before
