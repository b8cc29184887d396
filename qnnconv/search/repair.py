"""Building a binary that passes its check: a search over plans, which mostly ends at the first."""

import contextlib
from collections.abc import Hashable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from qnnconv import pipeline
from qnnconv.checking.checker import Checker, Extent, Fault, Verdict
from qnnconv.checking.emulation import Trial, compiles_anything
from qnnconv.checking.excerpts import distinct_blocks, emulator_seconds, ops_of
from qnnconv.checking.subject import Subject
from qnnconv.errors import QnnconvError, SdkError, SdkKilled, SdkRejection, UnsupportedModel
from qnnconv.files.staging import scratch_folder
from qnnconv.graph import Graph
from qnnconv.options import wants_estimates
from qnnconv.passes.canonicalize import canonicalize
from qnnconv.passes.plan import Plan
from qnnconv.samples.arrays import Sample
from qnnconv.sdk.compiler import Binary, compile_graphs, shares_weights
from qnnconv.sdk.nearest import estimating_nearest
from qnnconv.sdk.probes import why_not_for_this_npu, why_nothing_runs
from qnnconv.sdk.toolchain import Toolchain

MAX_WHOLE_SECONDS = 60  # beyond this estimate of the emulator's time, only the distinct blocks are run
MAX_REPAIRS = 16
MADE_UP = "the SNR was measured on made-up inputs. Real ones, given with --inputs, say more"


class Checked(NamedTuple):
    binary: Binary
    plan: Plan  # as repaired
    snr_db: list[dict[str, float]]  # for each graph, by output; empty where nothing was measured
    tried: list[list[Sample]]  # for each graph, the inputs that it was measured on


class Attempt(NamedTuple):
    plan: Plan
    binary: Binary | None  # None if the SDK crashed or refused
    verdicts: list[Verdict | None]  # for each graph up to the first that fails; None where nothing was measured

    @property
    def failure(self) -> Verdict | None:
        return next((verdict for verdict in self.verdicts if verdict and verdict.fault), None)


def build_checked(
    graphs: Sequence[Graph],
    subjects: Sequence[Subject],
    plan: Plan,
    toolchain: Toolchain,
    path: Path,
    verify: bool | None,
    checked_blocks: set[Hashable] | None = None,
    estimate: bool | None = False,
) -> Checked:
    """As `pipeline.build`, and the binary is checked. If it fails, it is repaired or refused.

    `verify` is True to run all of it whatever that costs, and False to run none. Binaries that share a set of
    `checked_blocks` are parts of one long run, and leave out the blocks that earlier ones had. `estimate` is as in
    `Options`.
    """
    builder = Builder(graphs, subjects, plan, toolchain, path, verify, checked_blocks)
    builder.estimates_nearest = not plan.soc.has_estimator and wants_estimates(estimate, verify)
    attempt, notes = builder.attempt(plan, graphs), list[str]()
    if attempt.failure:
        attempt, notes = _repair(builder, attempt)
    assert attempt.binary is not None
    attempt.binary.graphs[0].notes += notes
    ratios = []
    for final, subject, verdict in zip(attempt.binary.graphs, subjects, attempt.verdicts):
        final.notes += builder.notes(subject, final, verdict)
        ratios.append(dict(zip(subject.output_names, verdict.snr_db)) if verdict else {})
    tried = [builder.checker(subject).feeds if own else [] for subject, own in zip(subjects, ratios)]
    return Checked(attempt.binary, attempt.plan, ratios, tried)


class Builder:
    """Builds and checks one binary by any number of plans."""

    def __init__(
        self,
        graphs: Sequence[Graph],
        subjects: Sequence[Subject],
        plan: Plan,
        toolchain: Toolchain,
        path: Path,
        verify: bool | None,
        checked_blocks: set[Hashable] | None = None,
    ) -> None:
        self.subjects, self.toolchain, self.path, self.verify = subjects, toolchain, path, verify
        self._checked_blocks = checked_blocks
        self._checkers: dict[Subject, Checker] = {}
        self.estimates_nearest = False
        self._has_tried_machine = False
        self.why_not_run = None if verify is False else why_not_for_this_npu(plan.soc, toolchain)
        for graph, subject in zip(graphs, subjects):
            if verify is not False or subject.has_gate:
                pipeline.run_stages(graph, plan, subject.samples, toolchain, until=canonicalize)
                self.checker(subject, graph if graph.stages_done == 1 else None).start()

    def checker(self, subject: Subject, canonical: Graph | None = None) -> Checker:
        if subject not in self._checkers:
            if canonical is None:
                pipeline.run_stages(canonical := subject.translate(), Plan(), subject.samples, until=canonicalize)
            self._checkers[subject] = Checker(subject, canonical.copy()[0], self.toolchain)
            if self._checked_blocks is not None:
                self._checkers[subject].checked_blocks = self._checked_blocks
        return self._checkers[subject]

    def extent(self, final: Graph) -> Extent:
        if self.why_not_run:
            return Extent.NOTHING
        if self.verify is not None:
            return Extent.WHOLE if self.verify else Extent.NOTHING
        if self._checked_blocks is not None:
            return Extent.BLOCKS
        whole = emulator_seconds(ops_of(final))
        saves_little = whole <= MAX_WHOLE_SECONDS or emulator_seconds(distinct_blocks(final, set())) > 0.7 * whole
        return Extent.WHOLE if saves_little else Extent.BLOCKS

    def attempt(self, plan: Plan, graphs: Sequence[Graph] = ()) -> Attempt:
        """Writes the binary. `graphs` are used up; by default they are translated anew."""
        toolchain = self.toolchain if graphs else self.toolchain.quiet()
        graphs = graphs or [subject.translate() for subject in self.subjects]
        try:
            binary = pipeline.build(graphs, plan, [each.samples for each in self.subjects], toolchain, self.path)
        except (SdkError, SdkKilled, SdkRejection) as error:
            return Attempt(plan, None, self._not_compiled(plan, error))
        if not self.estimates_nearest:
            return self._checked(plan, binary, toolchain)
        with estimating_nearest(binary.graphs, plan.soc, plan.choices.level, toolchain) as estimates:
            tried = self._checked(plan, binary, toolchain)
            return tried if tried.failure else tried._replace(binary=binary._replace(nearest_estimates=estimates()))

    def _checked(self, plan: Plan, binary: Binary, toolchain: Toolchain) -> Attempt:
        verdicts: list[Verdict | None] = []
        for subject, final in zip(self.subjects, binary.graphs):
            is_checked = self.verify is not False or subject.has_gate
            with toolchain.step("Verifying") if is_checked else contextlib.nullcontext():
                verdicts.append(verdict := self.judge(subject, final, plan, binary) if is_checked else None)
            if verdict and verdict.fault:
                break
        return Attempt(plan, binary, verdicts)

    def judge(self, subject: Subject, final: Graph, plan: Plan, binary: Binary) -> Verdict | None:
        """None if no inputs could be made up that the model runs on."""
        checker, extent = self.checker(subject), self.extent(final)
        with self.runnable(binary, plan, extent) as path:
            try:
                verdict = checker.judge(final, plan, path, extent)
            except IndexError as error:
                if subject.samples.are_made_up:
                    return next(self.on_other_inputs(subject, final, plan, path, other_sizes=True), None)
                raise QnnconvError(f"the model cannot run on the inputs given: {error}") from None
            if (
                verdict.fault is Fault.MISCOMPILED
                and extent is not Extent.NOTHING
                and self._finds_machine_at_fault(plan)
            ):
                return self.judge(subject, final, plan, binary)
            if verdict.fault is Fault.INACCURATE and subject.samples.are_made_up:
                # One draw may be unlucky, so two more outvote it.
                others = self.on_other_inputs(subject, final, plan, path, other_sizes=False)
                if (first := next(others, None)) and not (first.fault or any(other.fault for other in others)):
                    return first
        return verdict

    def _finds_machine_at_fault(self, plan: Plan) -> bool:
        """After the first run that fails: whether the simplest binary fails here too."""
        if not self._has_tried_machine:
            self._has_tried_machine = True
            self.why_not_run = why_nothing_runs(plan.soc, self.toolchain)
        return bool(self.why_not_run)

    def on_other_inputs(
        self, subject: Subject, final: Graph, plan: Plan, path: Path, other_sizes: bool
    ) -> Iterator[Verdict]:
        checker = self.checker(subject)
        for feeds in subject.samples.alternatives(checker.canonical, other_sizes):
            with contextlib.suppress(IndexError):
                yield checker.judge(final, plan, path, self.extent(final), subject.cases([feeds]))

    @contextlib.contextmanager
    def runnable(self, binary: Binary, plan: Plan, extent: Extent) -> Iterator[Path]:
        """The binary, or for shared weights that come with no binary for the emulator, a passing one."""
        if plan.emulator_binary or extent is not Extent.WHOLE or not shares_weights(binary.graphs, plan.soc):
            yield self.path
        else:
            with scratch_folder(self.path.parent) as folder:
                level, path = plan.choices.level, folder / "unshared.bin"
                compile_graphs(binary.graphs, plan.soc, level, self.toolchain.quiet(), path, share_weights=False)
                yield path

    def notes(self, subject: Subject, final: Graph, verdict: Verdict | None) -> list[str]:
        """How far the figures can be trusted."""
        if verdict is None:
            unchecked = "no inputs could be made up to check the binary. Give real ones with --inputs"
            return [] if self.verify is False else [unchecked]
        notes = [*subject.notes, *([MADE_UP] if subject.samples.are_made_up else [])]
        if not subject.samples.has_inputs and len(subject.samples.calibration) == 1:
            notes.append("the SNR was measured on the one calibration sample, so it flatters")
        if self.extent(final) is Extent.BLOCKS:
            notes.append("the emulator ran each distinct block once, and the SNR is simulated. --verify runs the whole")
        elif self.why_not_run:
            notes.append(f"the binary was not run, and the SNR is simulated, since {self.why_not_run}")
        elif self.extent(final) is Extent.NOTHING:
            notes.append("the SNR is simulated, since --no-verify runs nothing on the emulator")
        return notes

    def _not_compiled(self, plan: Plan, error: QnnconvError) -> list[Verdict | None]:
        """Finds the graph that the SDK fails on. Raises the error if the SDK itself, or the machine, is at fault."""
        if isinstance(error, SdkKilled) or not compiles_anything(plan, self.toolchain):
            raise error
        for at, subject in enumerate(self.subjects):
            pipeline.run_stages(final := subject.translate(), plan, subject.samples)
            trial = Trial.of(final, self.checker(subject).feeds[0], plan)
            if len(self.subjects) == 1 or trial.fault_db(self.toolchain, 0, runs=False) is not None:
                return [*[None] * at, Verdict(Fault.MISCOMPILED, [], [], trial, error)]
        raise error


def _repair(builder: Builder, attempt: Attempt) -> tuple[Attempt, list[str]]:
    from qnnconv.search.remedies import Remedies

    notes: list[str] = []
    remedies = Remedies(builder.toolchain, runs=builder.verify is not False and not builder.why_not_run)
    with builder.toolchain.step("Repairing"):
        for _ in range(MAX_REPAIRS):
            if (failure := attempt.failure) is None:
                return attempt, notes
            subject = builder.subjects[len(attempt.verdicts) - 1]
            for plan, note, is_proven in remedies.suggest(builder.checker(subject), attempt.plan, failure):
                with contextlib.suppress(UnsupportedModel):
                    tried = builder.attempt(plan)
                    if is_proven or tried.failure is None or len(tried.verdicts) > len(attempt.verdicts):
                        attempt, notes = tried, [*notes, note]
                        break
            else:
                break
        if (failure := attempt.failure) is None:
            return attempt, notes
        refusal = remedies.refusal(builder.checker(subject), failure)
        is_first_guess = failure.trial.sample is builder.checker(subject).feeds[0] and not subject.samples.stated
        if subject.samples.are_made_up and is_first_guess and failure.fault is not Fault.MISCOMPILED:
            # Nothing says that the model is meant for inputs of unit size, so it may be sound for smaller ones.
            for feeds in subject.samples.alternatives(builder.checker(subject).canonical, other_sizes=True):
                with contextlib.suppress(IndexError):
                    builder.checker(subject).start(feeds).result()
                    if (attempt := builder.attempt(attempt.plan)).failure is None:
                        doubt = refusal.obstacles[0]._replace(cure="Check real inputs with --inputs")
                        return attempt, [*notes, f"on some made-up inputs, {doubt}"]
    raise refusal
