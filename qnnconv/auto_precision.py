"""--precision auto: the fastest mix of 8-bit, 16-bit and fp16 layers that is accurate enough."""

import dataclasses
import itertools
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from qnnconv import pipeline
from qnnconv.chips import Soc, find_soc
from qnnconv.errors import QnnconvError, UnsupportedModel
from qnnconv.files import scratch_folder
from qnnconv.graph import Graph
from qnnconv.graph.cost import floor_cycles
from qnnconv.options import Options
from qnnconv.quantize.mixing import Mix, Mixer
from qnnconv.quantize.placement import PRECISIONS
from qnnconv.quantize.quantizer import Quantizer
from qnnconv.sdk.compiler import Compiler, Estimate
from qnnconv.sdk.locate import find_sdk
from qnnconv.sdk.process import SdkProcess
from qnnconv.tuning import estimator_for

SPARE_DB = 3  # a mix is fitted to its target, so without this about half of all inputs would fall short
MARGINS_DB = (4, 7)  # by which a mix's simulation beats the target, as the emulator and other samples fare worse
HOPELESS_DB = 4  # a uniform precision whose simulation falls this far short is not compiled


class _Candidate(NamedTuple):
    precision: str  # the narrowest in it
    mix: Mix | None = None

    def __str__(self) -> str:
        counts = Counter((self.mix or {}).values())
        return ", ".join(f"{count} groups of layers in {name}" for name, count in counts.items()) or self.precision


def choose_precision(quantizer: Quantizer, options: Options) -> tuple[Options, str]:
    """Sets the quantizer to the winner. Returns the options to convert with, and a line about the choice."""
    soc, target = find_soc(options.soc), options.min_snr or 0.0
    quiet = dataclasses.replace(options, progress=lambda stage: None)
    candidates = _candidates(quantizer, quiet, ["w8a8", "w8a16", *(["fp16"] if soc.fp16 else [])], target)
    with scratch_folder() as folder:
        options.progress("Estimating each candidate")
        built, refusals = [], []
        for number, candidate in enumerate(candidates):
            try:
                graph = pipeline.prepare(quantizer.original, _adopt(quantizer, quiet, candidate), quantizer)
                estimate = _compile(graph, estimator_for(soc), options, binary := folder / f"{number}.bin")
                built.append((max(estimate.cycles if estimate else 0, floor_cycles(graph)), number, graph, binary))
            except UnsupportedModel as error:
                refusals.append(error)
        best = 0.0
        for _, number, graph, binary in sorted(built, key=lambda each: each[:2]):
            options.progress(f"Trying {candidates[number]}")
            if not soc.has_estimator:
                _compile(graph, soc, options, binary)
            reached = min(quantizer.measure(binary).values())
            if reached >= target + (SPARE_DB if candidates[number].mix else 0):
                return _adopt(quantizer, options, candidates[number]), f"--precision auto chose {candidates[number]}"
            best = best if candidates[number].mix else max(best, reached)
    if not built:
        raise refusals[-1]
    raise QnnconvError(f"no precision reaches {target:g} dB on {soc.name}: the best gave {best:g} dB. Lower --min-snr")


def _candidates(quantizer: Quantizer, options: Options, names: list[str], target: float) -> list[_Candidate]:
    graph = pipeline.simplified(quantizer.model, options)
    pipeline.mend(graph, options)
    pipeline.speed_up(graph, options, pipeline.saved_choices(options))
    quantizer.open_samples(graph)
    seen, method = quantizer.calibrate(graph, PRECISIONS["w8a8"])
    simulation = quantizer.simulation(graph, seen)
    quantizer.options.progress("Measuring each layer's sensitivity")

    def is_hopeful(name: str) -> bool:
        return simulation.noise(lambda _: PRECISIONS[name], method, True) <= 10 ** ((HOPELESS_DB - target) / 10)

    found = [_Candidate(name) for name in names if name == names[-1] or is_hopeful(name)]
    mixer = Mixer(simulation, names, method)
    for widest, margin in itertools.product(names[1:], MARGINS_DB):
        mix = mixer.cheapest(target + margin, widest)
        if mix and len(set(mix.values())) > 1 and _Candidate("w8a8", mix) not in found:
            found.append(_Candidate("w8a8", mix))
    return found


def _adopt(quantizer: Quantizer, options: Options, candidate: _Candidate) -> Options:
    quantizer.precision, quantizer.mix = candidate
    return dataclasses.replace(options, precision=candidate.precision)  # type: ignore[arg-type]


def _compile(graph: Graph, soc: Soc, options: Options, binary: Path) -> Estimate | None:
    with SdkProcess(find_sdk(options.sdk), options.verbose) as process, binary.open("wb") as file:
        compiler = Compiler(process, soc)
        compiler.submit(graph)
        estimate = compiler.finish()
        compiler.save(file)
    return estimate
