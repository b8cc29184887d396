"""One model, as one graph, into a context binary."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING

from qnnconv import pipeline
from qnnconv.arrays import Port
from qnnconv.chips import find_soc
from qnnconv.frontend.diagnosis import diagnosed
from qnnconv.frontend.reader import Model
from qnnconv.graph import Graph, Tensor
from qnnconv.graph.cost import floor_cycles
from qnnconv.options import Options
from qnnconv.passes.speed.choices import ALTERNATIVES, Choices
from qnnconv.result import Result
from qnnconv.sdk.compiler import Compiler, Settings
from qnnconv.sdk.process import SdkProcess

if TYPE_CHECKING:
    from qnnconv.quantize.quantizer import Quantizer


def compile_model(model: Model, options: Options, process: SdkProcess, binary: Path) -> Result:
    """Write `binary`, a draft that the caller puts in place. `process` is used up."""
    return compile_keeping_graph(model, options, process, binary)[0]


@diagnosed
def compile_keeping_graph(model: Model, options: Options, process: SdkProcess, binary: Path) -> tuple[Result, Graph]:
    """Also gives the lowered graph that the binary was built from."""
    quantizer, choices = pipeline.quantizer_for(model, options), pipeline.saved_choices(options)
    notes: list[str] = []
    if quantizer and options.precision == "auto":
        from qnnconv.auto_precision import choose_precision

        options, *notes = choose_precision(quantizer, options)
    graph = pipeline.simplified(quantizer.model if quantizer else model, options)
    graph.notes += notes
    if quantizer or options.tune:
        pipeline.mend(graph, options)
        if options.tune:
            choices = _tune(graph, options, choices, quantizer, binary.with_suffix(".tuning.json"))
        if not (options.tune and quantizer):
            pipeline.finish(graph, options, choices, quantizer)
        result = _collect(_submit(graph, options, choices, process), graph, options, binary)
    else:
        result, graph = _compile_while_mending(graph, options, choices, process, binary)
    process.close()
    if options.dump_graph:
        from qnnconv.accuracy.dump import dump_graph

        dump_graph(graph, options.dump_graph)
    if quantizer:
        result.snr_db = quantizer.confirm(binary, result.notes)
    elif options.verify:
        from qnnconv.accuracy.verify import verify

        options.progress("Verifying")
        result.snr_db = verify(model, binary, options, result.notes)
    return result, graph


def _submit(graph: Graph, options: Options, choices: Choices, process: SdkProcess) -> Compiler:
    options.progress("Compiling")
    compiler = Compiler(process, find_soc(options.soc))
    compiler.submit(graph, Settings(choices.level))
    return compiler


def _compile_while_mending(
    graph: Graph, options: Options, choices: Choices, process: SdkProcess, binary: Path
) -> tuple[Result, Graph]:
    """Few graphs need mending, so the SDK starts on this one as it is, and starts again if it does."""
    checked, _ = graph.copy()
    earlier_notes = len(checked.notes)
    pipeline.finish(graph, options, choices)
    with ThreadPoolExecutor(1) as pool:
        compiled = pool.submit(_collect, _submit(graph, options, choices, process), graph, options, binary)
        try:
            if not pipeline.mend(checked, options):
                graph.notes += checked.notes[earlier_notes:]
                return compiled.result(), graph
        finally:
            process.kill()
    process.restart()
    pipeline.finish(checked, options, choices)
    return _collect(_submit(checked, options, choices, process), checked, options, binary), checked


def _tune(graph: Graph, options: Options, start: Choices, quantizer: "Quantizer | None", file: Path) -> Choices:
    """Quantizing is too slow to repeat, so such a graph is finished here, and only the SDK's level is searched."""
    from qnnconv.tuning import search, write_tuning

    def finished(choices: Choices) -> Graph:
        trial, _ = graph.copy()
        pipeline.finish(trial, options, choices)
        return trial

    if quantizer:
        pipeline.finish(graph, options, start, quantizer)
    options.progress("Tuning")
    alternatives = {"level": ALTERNATIVES["level"]} if quantizer else ALTERNATIVES
    best, outcome = search((lambda _: graph) if quantizer else finished, start, alternatives, options)
    write_tuning(file, best)
    graph.notes += [outcome, f"to reuse the choices, pass --tuning with {file.name}, which is beside the output"]
    return best


def _collect(compiler: Compiler, graph: Graph, options: Options, binary: Path) -> Result:
    soc, estimate = compiler.soc, compiler.finish()
    with binary.open("wb") as file:
        compiler.save(file)
    return Result(
        output=str(options.output),
        soc=soc.name,
        sdk_version=compiler.sdk_version(),
        size_bytes=binary.stat().st_size,
        inputs=list(map(_port, graph.inputs)),
        outputs=list(map(_port, graph.outputs)),
        estimate=estimate,
        ops=dict(Counter(tensor.op for tensor in graph.order() if tensor.inputs)),
        rewrites=dict(graph.rewrites),
        notes=graph.notes,
        floor_cycles=floor_cycles(graph) if soc.has_estimator and soc.arch == 73 else None,
    )


def _port(edge: Tensor) -> Port:
    scaling = (float(edge.encoding.scale), -int(edge.encoding.zero_point)) if edge.encoding else (None, 0)
    return Port(str(edge.name), edge.shape, edge.dtype, *scaling)
