"""--precision auto: the fastest mix of 8-bit, 16-bit and fp16 layers that is accurate enough."""

import itertools
from collections import Counter
from dataclasses import replace

from qnnconv import pipeline
from qnnconv.checking.checker import Checker, Extent
from qnnconv.checking.subject import Subject
from qnnconv.errors import QnnconvError, UnsupportedModel
from qnnconv.files.staging import scratch_folder
from qnnconv.graph import Graph
from qnnconv.graph.cost import floor_cycles
from qnnconv.options import PRECISIONS
from qnnconv.passes.canonicalize import canonicalize
from qnnconv.passes.optimize import optimize
from qnnconv.passes.plan import Plan
from qnnconv.passes.quantize.calibrating import calibrate
from qnnconv.passes.quantize.simulation import Simulation
from qnnconv.samples.samples import Samples
from qnnconv.sdk.chips import estimator_for
from qnnconv.sdk.probes import why_not_run
from qnnconv.sdk.toolchain import Toolchain
from qnnconv.search.mixing import Mixer

SPARE_DB = 3  # a mix is fitted to its target, so without this about half of all inputs would fall short
MARGINS_DB = (4, 7)  # by which a mix's simulation beats the target, as the emulator and other samples fare worse
HOPELESS_DB = 4  # a uniform precision whose simulation falls this far short is not compiled


def choose_precision(graph: Graph, start: Plan, subject: Subject, toolchain: Toolchain) -> Plan:
    """The fastest plan whose binary reaches `start.min_snr` on the emulator. Only copies of the graph are rewritten."""
    soc, target, samples = start.soc, start.min_snr, subject.samples
    pipeline.run_stages(graph, start, samples, toolchain, until=canonicalize)
    checker = Checker(subject, graph.copy()[0], toolchain)
    toolchain.progress("Measuring each layer's sensitivity")
    plans = _candidates(graph, start, samples)
    toolchain.progress("Estimating each candidate")
    with scratch_folder() as folder, toolchain.quiet() as quiet:
        built, refusals = [], []
        for number, plan in enumerate(plans):
            trial, _ = graph.copy()
            path = folder / f"{number}.bin"
            try:
                pipeline.run_stages(trial, plan, samples)
                binary = pipeline.build([trial], replace(plan, soc=estimator_for(soc)), [samples], quiet, path)
            except UnsupportedModel as error:
                refusals.append(error)
            else:
                estimate = binary.estimates[trial.name]
                built.append((max(estimate.cycles if estimate else 0, floor_cycles(trial)), plan, trial, path))
        best, extent = 0.0, Extent.NOTHING if why_not_run(soc, toolchain) else Extent.WHOLE
        for _, plan, trial, path in sorted(built, key=lambda each: each[0]):
            toolchain.progress(f"Trying {describe(plan)}")
            if not soc.has_estimator:
                pipeline.build([trial], plan, [samples], quiet, path)
            reached = min(checker.judge(trial, plan, path, extent).snr_db, default=0)
            if reached >= target + (SPARE_DB if plan.precision_by_group else 0):
                return plan
            best = best if plan.precision_by_group else max(best, reached)
    if not built:
        raise refusals[-1]
    raise QnnconvError(f"no precision reaches {target:g} dB on {soc.name}: the best gave {best:g} dB. Lower --min-snr")


def describe(plan: Plan) -> str:
    counts = Counter(plan.precision_by_group.values())
    return ", ".join(f"{count} groups of layers in {name}" for name, count in counts.items()) or plan.precision


def _candidates(graph: Graph, start: Plan, samples: Samples) -> list[Plan]:
    names, target = ["w8a8", "w8a16", *(["fp16"] if start.soc.fp16 else [])], start.min_snr
    graph, _ = graph.copy()
    pipeline.run_stages(graph, start, samples, until=optimize)
    seen, method = calibrate(graph, start, samples)
    simulation = Simulation(graph, seen, samples)

    def is_hopeful(name: str) -> bool:
        return simulation.noise(lambda _: PRECISIONS[name], method) <= 10 ** ((HOPELESS_DB - target) / 10)

    found = [replace(start, precision=name) for name in names if name == names[-1] or is_hopeful(name)]
    mixer = Mixer(simulation, names, method)
    for widest, margin in itertools.product(names[1:], MARGINS_DB):
        mix = mixer.cheapest(target + margin, widest) or {}
        if len(set(mix.values())) > 1 and (plan := replace(start, precision_by_group=mix)) not in found:
            found.append(plan)
    return found
