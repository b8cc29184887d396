"""Comparing a conversion with ONNX Runtime tensor by tensor, to find where accuracy is lost."""

import contextlib
import math
from typing import NamedTuple

import numpy as np

from qnnconv import pipeline
from qnnconv.checking.checker import Checker, Extent, Fault
from qnnconv.checking.emulation import Trial
from qnnconv.checking.layer_table import Layer, Layers
from qnnconv.checking.locating import find_miscompiled
from qnnconv.checking.reference import nodes_for
from qnnconv.checking.subject import Outputs, Subject, cpu_values
from qnnconv.errors import Origin, QnnconvError, UnsupportedModel
from qnnconv.files.staging import scratch_folder
from qnnconv.frontend.reader import Model
from qnnconv.frontend.topology import origin_of, reads
from qnnconv.graph import Array, Graph, Tensor, Trait
from qnnconv.graph.interpret import output_values
from qnnconv.graph.names import NamePool
from qnnconv.graph.types import BOOL, FLOAT32, INT32
from qnnconv.options import Options
from qnnconv.passes.canonicalize import canonicalize
from qnnconv.passes.fp16.overflow import is_quantized
from qnnconv.passes.plan import Plan
from qnnconv.passes.quantize import quantize
from qnnconv.samples.arrays import Sample
from qnnconv.samples.samples import Samples
from qnnconv.samples.snr import EXACT, output_snr_db
from qnnconv.sdk.toolchain import Toolchain

MAX_LAYERS = 2000  # beyond either limit, evenly spaced ones are compared
MAX_ELEMENTS = 2**28


class _Probe(NamedTuple):
    output: str  # of the binary
    factor: float = 1  # restores a tensor that is held rescaled


def compare_layers(model: Model, options: Options, subject: Subject, plan: Plan, toolchain: Toolchain) -> Layers:
    """Tensors that were fused away, such as those inside a written-out norm, are left out.

    A binary that gives out its inner tensors is fused less, so the outputs' figures come from one that does not.
    """
    outputs, samples, graph = list(subject.output_names), subject.samples, subject.translate()
    pipeline.run_stages(graph, plan, samples, toolchain, until=canonicalize)
    checker, feeds = Checker(subject, graph.copy()[0], toolchain), samples.example(graph)
    checker.start(feeds)
    with scratch_folder() as folder:
        binary = pipeline.build([subject.translate()], plan, [samples], toolchain, path := folder / "whole.bin")
        with toolchain.step("Comparing"):
            verdict = checker.judge(binary.graphs[0], plan, path, Extent.WHOLE)
            site = find_miscompiled(verdict, toolchain) if verdict.fault is Fault.MISCOMPILED else None
            pipeline.run_stages(graph, plan, samples, until=quantize)
            as_whole = Trial.of(binary.graphs[0], feeds, plan).plan  # more outputs must not change the level
            probes, got = _run_probed(graph, model, outputs, checker, as_whole, samples, toolchain)
            expected = dict(zip(probes, _reference(model, options, subject, feeds, list(probes))))

    def ratio(name: str, probe: _Probe) -> float:
        have = got[probe.output].reshape(expected[name].shape)
        return output_snr_db(expected[name], have if probe.factor == 1 else have * probe.factor)

    ratios = {name: ratio(name, probe) for name, probe in probes.items()} | dict(zip(outputs, verdict.snr_db))
    miscompiled = site.op.origin if site else None
    rows, reaching = [], dict[str, float]()  # the SNR of each tensor, or else the lowest of those that it is made from
    for node in nodes_for(model, outputs):
        before = min((reaching.get(name, EXACT) for name in reads(node)), default=EXACT)
        if site and origin_of(node) == miscompiled:
            ratios[node.output[0]] = min(site.snr_db, ratios.get(node.output[0], EXACT))
        for name in node.output:
            reaching[name] = ratios.get(name, before)
            if name in ratios:
                want = expected.get(name, np.zeros(0))
                peak = float(np.abs(want[np.isfinite(want)].astype(np.float64)).max(initial=0))
                rows.append(Layer(name, *origin_of(node), ratios[name], before, peak, name in outputs))
    return Layers(rows, plan.min_snr, samples.are_made_up, miscompiled and miscompiled.node)


def _run_probed(
    graph: Graph, model: Model, outputs: list[str], checker: Checker, plan: Plan, samples: Samples, toolchain: Toolchain
) -> tuple[dict[str, _Probe], dict[str | None, Array]]:
    """The probes and the binary's outputs.

    Reading a tensor may keep its op from being fused or from running in integers. Such probes are given up.
    """
    probes = _probe(graph, model, outputs)
    while True:
        probed, _ = graph.copy()
        try:
            pipeline.run_stages(probed, plan, samples)
            return probes, dict(
                zip((y.name for y in probed.outputs), Trial.of(probed, checker.feeds[0], plan).emulate(toolchain))
            )
        except UnsupportedModel as error:
            if not (inner := graph.outputs[len(outputs) :]):
                raise
            blamed = {Origin(each.node, each.op) for each in error.obstacles}
        of_blamed = [y for y in inner if y.origin in blamed]
        unrounded = [y for y in inner if y.inputs[0].before(Trait.VIEW).op != "FakeQuantize"]
        for y in of_blamed or unrounded or inner:
            graph.outputs.remove(y)
            graph.rewire(y, [])
        graph.prune()
        left = {y.name for y in graph.outputs}
        probes = {name: probe for name, probe in probes.items() if probe.output in left}


def _reference(model: Model, options: Options, subject: Subject, feeds: Sample, names: list[str]) -> Outputs:
    """As in a conversion's check: ONNX Runtime's values, else those of ONNX's evaluator, else our own in float32."""
    for by_onnx in (False, True):
        with contextlib.suppress(QnnconvError):
            return cpu_values(model, options, [feeds], by_onnx, names)[0]
    graph = subject.translate()
    graph.outputs = []
    for name in names:
        graph.add_output(name, graph.named[name], graph.named[name].dtype)
    return output_values(graph, feeds)


def _probe(graph: Graph, model: Model, outputs: list[str]) -> dict[str, _Probe]:
    """Make the graph give its inner tensors too. They are keyed by their ONNX names."""
    probes = {name: _Probe(str(y.name)) for name, y in zip(outputs, graph.outputs)}
    live = set(graph.order())
    inner = [name for node in nodes_for(model, outputs) for name in node.output if name in graph.named]
    held = {name: found for name in inner if (found := _as_held(graph.named[name], live))}
    # A quantized tensor goes by the last of its names, which is the one after rounding.
    last_names = {x: name for name, (x, _) in held.items()}
    held = {name: held[name] for name in last_names.values() if name not in probes}
    step = math.ceil(max(len(held) / MAX_LAYERS, sum(x.size for x, _ in held.values()) / MAX_ELEMENTS, 1))
    pool = NamePool(str(x.name) for x in (*graph.inputs, *graph.outputs))
    for name, (x, factor) in list(held.items())[::step]:
        probes[name] = _Probe(pool.get_unique_name("layer"), factor)
        dtype = FLOAT32 if x.is_float else BOOL if x.dtype == BOOL else INT32
        with graph.at(x.origin):
            graph.add_output(probes[name].output, x if 1 <= x.rank <= 5 else x.reshape((-1,)), dtype)
    graph.prune()
    return probes


def _as_held(named: Tensor, live: set[Tensor]) -> tuple[Tensor, float] | None:
    """The tensor and a factor for it, if the graph still computes its values, in whatever order."""
    x, factor = named.graph.current(named), 1.0
    while x not in live and x.op == "Mul" and (scale := x.inputs[1].scalar) and math.frexp(scale)[0] == 0.5:
        x, factor = x.inputs[0], factor * scale
    moves = []
    while x not in live and x.op in ("Reshape", "Transpose", "Slice"):
        moves.append(x)
        x = x.inputs[0]
    if x not in live or not x.inputs:
        return None
    readers = [y for y in x.readers if y in live]
    if all(y.op in ("Relu", "Clip") and is_quantized(y) for y in readers) and x.op != "FakeQuantize":
        return None
    if all(y.op == "FakeQuantize" for y in readers):  # only its rounded values exist
        x = readers[0]
    for move in reversed(moves):
        with x.graph.at(move.origin):
            x = move.with_inputs(x)
    return x, factor
