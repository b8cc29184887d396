"""--tune: searching a plan's choices against Qualcomm's estimator, and the file that keeps the outcome."""

import contextlib
import os
import threading
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

from qnnconv import pipeline
from qnnconv.errors import QnnconvError, SdkError, UnsupportedModel
from qnnconv.files import PathLike
from qnnconv.files.records import as_json, read_record
from qnnconv.graph import Graph
from qnnconv.graph.cost import floor_cycles
from qnnconv.passes.fp16 import make_fp16_safe
from qnnconv.passes.plan import TOKEN_HEIGHTS, Choices, Plan
from qnnconv.samples.samples import Samples
from qnnconv.sdk.chips import estimator_for
from qnnconv.sdk.level import level_for
from qnnconv.sdk.toolchain import Toolchain

HEADER = {"format": 1}
MAX_AT_ONCE = 4  # each trial holds a copy of the weights
ALTERNATIVES: Mapping[str, Sequence[int]] = {
    "level": (1, 3, 2),
    "token_height": TOKEN_HEIGHTS,
    "split_heads": (True, False),
    "widest_output": (1024, 2048, 4096, 2**30),
    **dict.fromkeys(("pack_images", "keep_feature_maps", "fill_tiles", "transpose_early"), (True, False)),
}


@dataclass
class _TuningFile:
    choices: dict[str, bool | int | None]  # None leaves a choice at its default

    def __post_init__(self) -> None:
        for name, value in self.choices.items():
            if name not in ALTERNATIVES or value not in (*ALTERNATIVES[name], None):
                raise ValueError(f"{name!r} cannot be {value!r}")


def read_tuning(path: PathLike) -> Choices:
    stored = read_record(path, _TuningFile, HEADER, QnnconvError(f"{path} is not a tuning file that --tune wrote"))
    return Choices(**{name: value for name, value in stored.choices.items() if value is not None})  # type: ignore[arg-type]


def write_tuning(path: Path, choices: Choices) -> None:
    path.write_text(as_json({"choices": choices._asdict()}, HEADER), encoding="utf-8")


def tune(graph: Graph, start: Plan, samples: Samples, toolchain: Toolchain, seconds: float) -> Plan:
    """The fastest plan found in the time allowed. Each round tries every change of one choice, and moves to the best.

    The graph is taken through the stages that no choice affects, and gets a note about the search.
    """
    quantizes = bool(start.precision_of(graph).weights)  # that is too slow to repeat, so only the level is searched
    pipeline.run_stages(graph, start, samples, toolchain, until=pipeline.STAGES[-1] if quantizes else make_fp16_safe)
    alternatives = {"level": ALTERNATIVES["level"]} if quantizes else ALTERNATIVES
    toolchain.progress("Tuning")
    best = start.choices
    trials = _Trials(graph, start, samples, toolchain.quiet(), seconds)
    with ThreadPoolExecutor(min(os.cpu_count() or 1, MAX_AT_ONCE)) as pool, contextlib.closing(trials):
        while True:
            nearby = [best._replace(**{name: value}) for name, values in alternatives.items() for value in values]  # type: ignore[arg-type]
            list(pool.map(trials.run, [each for each in dict.fromkeys([best, *nearby]) if each not in trials.cycles]))
            credible = [choices for choices, cycles in trials.cycles.items() if cycles]
            found = min(credible, key=lambda each: (trials.cycles[each], each != best), default=best)
            if found == best:
                break
            best = found
    estimator = estimator_for(start.soc).name
    if not trials.cycles.get(start.choices):
        graph.notes.append(
            f"tuning kept the defaults: {estimator}'s estimator gave no credible figure for them in time"
        )
        return start
    stand_in = "" if start.soc.has_estimator else f", as {start.soc.name} has no estimator"
    gain = f"{trials.cycles[start.choices]:,} to {trials.cycles[best]:,} estimated cycles"
    graph.notes.append(f"tuning compiled {len(trials.by_structure)} graphs for {estimator}{stand_in}: {gain}")
    return replace(start, choices=best)


class _Trials:
    def __init__(self, graph: Graph, start: Plan, samples: Samples, toolchain: Toolchain, seconds: float) -> None:
        self._graph, self._start, self._samples, self._toolchain = graph, start, samples, toolchain
        self.cycles: dict[Choices, int | None] = {}  # None where there is no credible estimate
        self.by_structure: dict[int, int | None] = {}  # many choices do not touch a given model
        self._deadline = time.monotonic() + seconds
        self._alarm = threading.Timer(min(seconds, threading.TIMEOUT_MAX), self.close)
        self._alarm.start()

    def close(self) -> None:
        self._deadline = 0
        self._alarm.cancel()
        self._toolchain.close()

    def run(self, choices: Choices) -> None:
        self.cycles[choices] = None
        if time.monotonic() >= self._deadline:
            return
        plan, (graph, _) = replace(self._start, choices=choices), self._graph.copy()
        with contextlib.suppress(UnsupportedModel, SdkError):  # these choices are refused, or the time is up
            pipeline.run_stages(graph, plan, self._samples)
            structure = hash((level_for(graph, choices.level), *((x.op, x.shape) for x in graph.order())))
            if structure not in self.by_structure:
                self.by_structure[structure] = self._estimate(graph, replace(plan, soc=estimator_for(plan.soc)))
            self.cycles[choices] = self.by_structure[structure]

    def _estimate(self, graph: Graph, plan: Plan) -> int | None:
        estimate = pipeline.build([graph], plan, [self._samples], self._toolchain, None).estimates[graph.name]
        floor = floor_cycles(graph) // plan.soc.most_speedup
        return estimate.cycles if estimate and estimate.cycles >= floor else None
