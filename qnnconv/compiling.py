"""One model, as one graph, into a context binary."""

from collections import Counter
from pathlib import Path

from qnnconv.arrays import Port
from qnnconv.chips import find_soc
from qnnconv.frontend.reader import Model
from qnnconv.graph import Graph
from qnnconv.graph.cost import floor_cycles
from qnnconv.options import Options
from qnnconv.pipeline import prepare, quantizer_for
from qnnconv.result import Result
from qnnconv.sdk.compiler import Compiler
from qnnconv.sdk.process import SdkProcess


def compile_model(model: Model, options: Options, process: SdkProcess, binary: Path) -> Result:
    """Write `binary`, a draft that the caller puts in place. `process` is used up."""
    return compile_keeping_graph(model, options, process, binary)[0]


def compile_keeping_graph(model: Model, options: Options, process: SdkProcess, binary: Path) -> tuple[Result, Graph]:
    """Also gives the lowered graph that the binary was built from."""
    soc = find_soc(options.soc)
    quantizer = quantizer_for(model, options)
    graph = prepare(model, options, quantizer)
    options.progress("Compiling")
    compiler = Compiler(process, soc)
    compiler.submit(graph)
    estimate = compiler.finish()
    with binary.open("wb") as file:
        compiler.save(file)
    result = Result(
        output=str(options.output),
        soc=soc.name,
        sdk_version=compiler.sdk_version(),
        size_bytes=binary.stat().st_size,
        inputs=[Port(str(x.name), x.shape, x.dtype) for x in graph.inputs],
        outputs=[Port(str(y.name), y.shape, y.dtype) for y in graph.outputs],
        estimate=estimate,
        ops=dict(Counter(tensor.op for tensor in graph.order() if tensor.inputs)),
        rewrites=dict(graph.rewrites),
        notes=graph.notes,
        floor_cycles=floor_cycles(graph) if soc.has_estimator and soc.arch == 73 else None,
    )
    process.close()
    if quantizer:
        result.snr_db = quantizer.confirm(binary)
    elif options.verify:
        from qnnconv.accuracy.verify import verify

        options.progress("Verifying")
        result.snr_db = verify(model, binary, options)
    return result, graph
