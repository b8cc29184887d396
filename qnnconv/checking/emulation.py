"""Running a final graph on the emulator, and telling whether the SDK's result is what its arithmetic explains."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from qnnconv import pipeline
from qnnconv.checking.excerpts import Excerpt
from qnnconv.errors import SdkError, SdkRejection
from qnnconv.files.staging import scratch_folder
from qnnconv.graph import Array, Graph, Tensor
from qnnconv.graph.decisions import is_decision
from qnnconv.graph.simulation import Arithmetic, as_port, simulate
from qnnconv.graph.types import INT32, INT64
from qnnconv.passes.legalize.io_format import to_binary
from qnnconv.passes.plan import Plan
from qnnconv.samples.arrays import Port, Sample
from qnnconv.samples.samples import Samples
from qnnconv.samples.scoring import Score, Scorer
from qnnconv.sdk.level import level_for
from qnnconv.sdk.runtime import Session
from qnnconv.sdk.toolchain import Toolchain

# The emulator's kernels round a few times where the simulation rounds once. A miscompiled op mostly leaves
# 30 dB less than the simulation, or worse.
MARGIN_DB = 10.0

ScoreOutputs = Callable[[Sequence[Array], Sequence[Array]], list[Score]]  # from the right outputs and those found


class Trial(NamedTuple):
    """A final graph with inputs in the form that its binary takes."""

    graph: Graph
    feeds: Sample
    plan: Plan  # its level is fixed, so that excerpts are compiled as the whole was
    sample: Sample  # the inputs of the whole model that the feeds come from

    @classmethod
    def of(cls, graph: Graph, sample: Sample, plan: Plan) -> "Trial":
        feeds = to_binary(sample, list(map(Port.of, graph.inputs)), plan)
        level = level_for(graph, plan.choices.level)
        return cls(graph, feeds, replace(plan, choices=plan.choices._replace(level=level)), sample)

    def excerpt(self, excerpt: Excerpt, values: Mapping[Tensor, Array] | None = None) -> "Trial":
        """Its inputs get the values that they have in this trial."""
        values = values or simulate(self.graph, self.feeds, Arithmetic.ROUNDED, excerpt.sources).values
        pairs = zip(excerpt.graph.inputs, excerpt.sources)
        feeds = {str(x.name): values[source] if source.name else as_port(x, values[source]) for x, source in pairs}
        return self._replace(graph=excerpt.graph, feeds=feeds)

    def emulate(self, toolchain: Toolchain, runs: bool = True) -> list[Array]:
        """Compile it and, if it `runs`, give its outputs."""
        with scratch_folder() as folder, toolchain.quiet() as quiet:
            pipeline.build([self.graph], self.plan, [Samples(self.graph)], quiet, path := folder / "trial.bin")
            return run_binary(path, self.graph, [self.feeds], toolchain)[0] if runs else []

    def fault_db(self, toolchain: Toolchain, bar_db: float, runs: bool = True) -> float | None:
        """The SNR that the SDK leaves, if it is below `bar_db` through the SDK's own fault. A crash leaves 0."""
        try:
            got = self.emulate(toolchain, runs)
        except (SdkError, SdkRejection):
            return 0
        if not runs:
            return None
        outputs, scorer = self.graph.outputs, Scorer(self.graph)

        def score(want: Sequence[Array], have: Sequence[Array]) -> list[Score]:
            sides = ([y.encoding.dequantize(v) if y.encoding else v for y, v in zip(outputs, s)] for s in (want, have))
            return scorer.scores(*([side] for side in sides))

        decisions = {y: y.encoding.dequantize(v) if y.encoding else v for y, v in zip(outputs, got) if is_decision(y)}
        found = replayed(self, got, decisions, score)
        if min(each.worst_db for each in found) >= bar_db:
            return None
        chip = simulate(self.graph, self.feeds, Arithmetic.CHIP)
        expected = replayed(self, chip.outputs(self.graph), chip.decisions, score)
        return None if is_explained(found, expected, bar_db) else min(each.worst_db for each in found)


def compiles_anything(plan: Plan, toolchain: Toolchain) -> bool:
    """Whether the SDK works at all for this chip, so that a failure can be the graph's doing."""
    graph = Graph()
    graph.stages_done = len(pipeline.STAGES)
    graph.add_output("y", graph.add_input("x", (1,), INT32), INT64)
    return Trial(graph, {}, plan, {}).fault_db(toolchain, 0, runs=False) is None


def run_binary(path: Path, graph: Graph, samples: Sequence[Sample], toolchain: Toolchain) -> list[list[Array]]:
    """The graph's outputs for each sample."""
    with Session(path, toolchain.sdk, toolchain.verbose) as session:
        runs = (session.run(feeds, graph.name, range_check=False) for feeds in samples)
        return [[values[str(y.name)].reshape(y.shape) for y in graph.outputs] for values in runs]


def replayed(trial: Trial, got: Sequence[Array], decisions: Mapping[Tensor, Array], score: ScoreOutputs) -> list[Score]:
    """Scores against an exact run that breaks ties as `got` did. Decisions that were no near ties lower them all."""
    exact = simulate(trial.graph, trial.feeds, Arithmetic.EXACT, forced=decisions)
    regret = round(min(exact.regret_db, 300.0), 1)
    return [Score(*(min(db, regret) for db in each)) for each in score(exact.outputs(trial.graph), got)]


def is_explained(found: Sequence[Score], simulated: Sequence[Score], bar_db: float) -> bool:
    """Whether each of the emulator's scores is good, or else about as bad as the simulation's."""
    pairs = (pair for scores in zip(found, simulated) for pair in zip(*scores))
    return all(db >= min(bar_db, expected - MARGIN_DB) for db, expected in pairs)
