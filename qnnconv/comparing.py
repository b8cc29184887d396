"""Comparing a conversion with ONNX Runtime tensor by tensor, to find where accuracy is lost."""

import dataclasses
import math
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np

from qnnconv.accuracy.bounds import is_quantized
from qnnconv.accuracy.comparison import EXACT, Layer, Layers
from qnnconv.accuracy.cpu import nodes_for
from qnnconv.accuracy.snr import output_snr_db
from qnnconv.accuracy.verify import least_snr, run_both, trial_inputs
from qnnconv.chips import find_soc
from qnnconv.frontend.reader import Model, read_model
from qnnconv.frontend.topology import origin_of, reads
from qnnconv.frontend.translate import output_names
from qnnconv.graph import Graph, Tensor
from qnnconv.graph.names import NamePool
from qnnconv.graph.types import BOOL, FLOAT32, INT32
from qnnconv.options import ModelSource, Options
from qnnconv.pipeline import prepare, quantizer_for
from qnnconv.sdk.compiler import Compiler
from qnnconv.sdk.locate import find_sdk
from qnnconv.sdk.process import SdkProcess

MOST_LAYERS = 2000  # beyond either limit, evenly spaced ones are compared
MOST_ELEMENTS = 2**28


class _Probe(NamedTuple):
    output: str  # of the binary
    factor: float = 1  # restores a tensor that is held rescaled


def compare_layers(source: ModelSource, options: Options) -> Layers:
    """Tensors that were fused away, such as those inside a written-out norm, are left out."""
    plain = Options()
    options = dataclasses.replace(options, io_layout=plain.io_layout, io_type=plain.io_type)
    model, soc, probes = read_model(source), find_soc(options.soc), dict[str, _Probe]()
    outputs, feeds = output_names(model, options), trial_inputs(model, options)
    if (quantizer := quantizer_for(model, options)) and options.precision == "auto":
        from qnnconv.auto_precision import choose_precision

        options, _ = choose_precision(quantizer, options)
    with tempfile.TemporaryDirectory() as folder:
        binary = Path(folder, "layers.bin")
        with SdkProcess(find_sdk(options.sdk), options.verbose) as process, binary.open("wb") as file:
            graph = prepare(model, options, quantizer, lambda graph: probes.update(_probe(graph, model, outputs)))
            options.progress("Compiling")
            compiler = Compiler(process, soc)
            compiler.submit(graph)
            compiler.finish()
            compiler.save(file)
        options.progress("Comparing")
        expected, got = run_both(model, binary, options, feeds, list(probes))

    rows, reaching = [], dict[str, float]()  # the SNR of each tensor, or else the lowest of those that it is made from
    for node in nodes_for(model, outputs):
        before = min((reaching.get(name, EXACT) for name in reads(node)), default=EXACT)
        for name in node.output:
            reaching[name] = before
            if probe := probes.get(name):
                want, have = expected[name], got[probe.output].reshape(expected[name].shape)
                reaching[name] = output_snr_db(want, have if probe.factor == 1 else have * probe.factor)
                peak = float(np.abs(want[np.isfinite(want)].astype(np.float64)).max(initial=0))
                rows.append(Layer(name, *origin_of(node), reaching[name], before, peak, name in outputs))
    return Layers(rows, least_snr(options), made_up=options.inputs is None and options.calibration is None)


def _probe(graph: Graph, model: Model, outputs: list[str]) -> dict[str, _Probe]:
    """Make the graph give its inner tensors too. They are keyed by their ONNX names."""
    probes = {name: _Probe(str(y.name)) for name, y in zip(outputs, graph.outputs)}
    live = set(graph.order())
    inner = [name for node in nodes_for(model, outputs) for name in node.output if name in graph.named]
    held = {name: found for name in inner if (found := _as_held(graph.named[name], live))}
    # A quantized tensor goes by the last of its names, which is the one after rounding.
    held = dict({x: (name, (x, factor)) for name, (x, factor) in held.items()}.values())
    held = {name: found for name, found in held.items() if name not in probes}
    step = math.ceil(max(len(held) / MOST_LAYERS, sum(x.size for x, _ in held.values()) / MOST_ELEMENTS, 1))
    pool = NamePool(str(x.name) for x in (*graph.inputs, *graph.outputs))
    for name, (x, factor) in list(held.items())[::step]:
        graph.origin, probes[name] = x.origin, _Probe(pool.get_unique_name("layer"), factor)
        dtype = FLOAT32 if x.is_float else BOOL if x.dtype == BOOL else INT32
        graph.add_output(probes[name].output, x if 1 <= x.rank <= 5 else x.reshape((-1,)), dtype)
    graph.origin = None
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
    if all(y.op in ("Relu", "Clip") and is_quantized(y) for y in readers) and x.op != "Snap":
        return None
    if all(y.op == "Snap" for y in readers):  # only its rounded values exist
        x = readers[0]
    for move in reversed(moves):
        x = move.with_inputs(x)
    return x, factor
