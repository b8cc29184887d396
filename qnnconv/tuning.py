"""Searching the choices against Qualcomm's estimator, and the file that keeps the outcome."""

import contextlib
import json
import os
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from qnnconv.chips import SOCS, Soc, find_soc
from qnnconv.errors import QnnconvError
from qnnconv.files import PathLike
from qnnconv.graph import Graph
from qnnconv.graph.cost import floor_cycles
from qnnconv.options import Options
from qnnconv.passes.speed.choices import ALTERNATIVES, Choices
from qnnconv.sdk.compiler import Compiler, Settings
from qnnconv.sdk.level import level_for
from qnnconv.sdk.locate import find_sdk
from qnnconv.sdk.process import SdkProcess

FORMAT = 1
MOST_AT_ONCE = 4  # each holds a copy of the weights


def read_tuning(path: PathLike) -> Choices:
    try:
        stored = json.loads(Path(path).read_bytes())
        if stored["format"] != FORMAT:
            raise ValueError(f"it has format {stored['format']!r}, and this release reads {FORMAT}")
        for name, value in stored["choices"].items():
            if value not in (*ALTERNATIVES.get(name, ()), None) or name not in ALTERNATIVES:
                raise ValueError(f"{name!r} cannot be {value!r}")
        return Choices(**{name: value for name, value in stored["choices"].items() if value is not None})
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise QnnconvError(f"{path} is not a tuning file ({error}). Make one with --tune") from None


def write_tuning(path: Path, choices: Choices) -> None:
    path.write_text(json.dumps({"format": FORMAT, "choices": choices._asdict()}, indent=1) + "\n", encoding="utf-8")


def estimator_for(soc: Soc) -> Soc:
    """The chip itself if the SDK has an estimator for it, else the nearest in architecture that has."""
    return soc if soc.has_estimator else min((s for s in SOCS if s.has_estimator), key=lambda s: abs(s.arch - soc.arch))


def search(
    build: Callable[[Choices], Graph], start: Choices, alternatives: Mapping[str, Sequence[Any]], options: Options
) -> tuple[Choices, str]:
    """The best choices found in the time allowed, and a line about the search.

    Each round tries every change of one choice, and moves to the best. `build` gives a lowered graph.
    """
    soc = find_soc(options.soc)
    trials = _Trials(build, estimator_for(soc), options)
    best = start
    with ThreadPoolExecutor(min(os.cpu_count() or 1, MOST_AT_ONCE)) as pool, contextlib.closing(trials):
        while True:
            nearby = [best._replace(**{name: value}) for name, values in alternatives.items() for value in values]
            list(pool.map(trials.run, [each for each in dict.fromkeys([best, *nearby]) if each not in trials.cycles]))
            found = min(trials.believed(), key=lambda each: (trials.cycles[each], each != best), default=best)
            if found == best:
                break
            best = found
    if not trials.cycles.get(start):
        return (
            start,
            f"tuning kept the defaults: {trials.soc.name}'s estimator gave no credible figure for them in time",
        )
    stand_in = "" if soc.has_estimator else f", as {soc.name} has no estimator"
    gain = f"{trials.cycles[start]:,} to {trials.cycles[best]:,} estimated cycles"
    return best, f"tuning compiled {trials.compiled} graphs for {trials.soc.name}{stand_in}: {gain}"


class _Trials:
    def __init__(self, build: Callable[[Choices], Graph], soc: Soc, options: Options) -> None:
        self.build, self.soc, self.options = build, soc, options
        self.cycles: dict[Choices, int | None] = {}
        self._by_structure: dict[int, int | None] = {}
        self._deadline = time.monotonic() + options.tune_seconds
        self._running: set[SdkProcess] = set()
        self._alarm = threading.Timer(min(options.tune_seconds, threading.TIMEOUT_MAX), self.close)
        self._alarm.start()

    @property
    def compiled(self) -> int:
        return len(self._by_structure)

    def believed(self) -> list[Choices]:
        return [choices for choices, cycles in self.cycles.items() if cycles]

    def close(self) -> None:
        self._deadline = 0
        self._alarm.cancel()
        for process in list(self._running):
            process.kill()

    def run(self, choices: Choices) -> None:
        self.cycles[choices] = None
        with contextlib.suppress(QnnconvError):  # refused by the SDK, or stopped at the deadline
            if time.monotonic() < self._deadline:
                graph = self.build(choices)
                level = level_for(graph, choices.level)
                structure = hash((level, *((tensor.op, tensor.shape) for tensor in graph.order())))
                if structure not in self._by_structure:  # many choices do not touch a given model
                    self._by_structure[structure] = self._estimate(graph, level)
                self.cycles[choices] = self._by_structure[structure]

    def _estimate(self, graph: Graph, level: int) -> int | None:
        with SdkProcess(find_sdk(self.options.sdk), self.options.verbose) as process:
            self._running.add(process)
            if time.monotonic() > self._deadline:
                process.kill()
            compiler = Compiler(process, self.soc)
            compiler.submit(graph, Settings(level))
            estimate = compiler.finish()
        # The floor is that of a v73 chip; later ones are up to twice as fast.
        floor = floor_cycles(graph) // (1 if self.soc.arch == 73 else 2)
        return estimate.cycles if estimate and estimate.cycles >= floor else None
