"""Small models in ONNX's text syntax, and the two ways of checking them: on the emulator, and in numpy."""

import copy
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

import qnnconv
from qnnconv import pipeline
from qnnconv.checking.unsigned_weights import make_weights_unsigned
from qnnconv.frontend.reader import read_model
from qnnconv.frontend.translate import translate
from qnnconv.graph.debugging import verify_graph
from qnnconv.graph.interpret import interpret
from qnnconv.options import Options
from qnnconv.passes.plan import Plan
from qnnconv.samples.samples import Samples
from qnnconv.search.planning import stated_plan
from support.closeness import FLOOR, assert_close, term_sizes


def normal(*shape, scale=1.0, seed=None):
    """Seeded by the shape, unless told otherwise."""
    return (np.random.default_rng(shape if seed is None else seed).standard_normal(shape) * scale).astype(np.float32)


def as_arrays(values):
    """Plain Python floats become float32."""
    arrays = {name: np.asarray(value) for name, value in values.items()}
    plain = {name for name, value in values.items() if not isinstance(value, np.ndarray | np.generic)}
    return {name: a.astype(np.float32) if name in plain and a.dtype.kind == "f" else a for name, a in arrays.items()}


def make_model(nodes, inputs, outputs="y", opset=21, **constants):
    graph = onnx.parser.parse_graph(f"test () => () {{ {nodes} }}")
    for name, x in as_arrays(inputs).items():
        graph.input.append(helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape))
    graph.initializer.extend(numpy_helper.from_array(x, name) for name, x in as_arrays(constants).items())
    graph.output.extend(map(helper.make_empty_tensor_value_info, outputs.split()))
    opsets = [helper.make_opsetid("", opset), *(helper.make_opsetid(d, 1) for d in {n.domain for n in graph.node} if d)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10)


def cpu_values(model, inputs):
    """ONNX Runtime's, or for what it has no kernel for, those of ONNX's reference implementation."""
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    make_weights_unsigned((exact := copy.deepcopy(model)).graph)
    try:
        session = ort.InferenceSession(exact.SerializeToString(), options, ["CPUExecutionProvider"])
    except Exception as error:
        if "NOT_IMPLEMENTED" not in str(error) and "opset" not in str(error).lower():
            raise
        session = ReferenceEvaluator(model)
    return dict(zip((output.name for output in model.graph.output), session.run(None, as_arrays(inputs))))


def htp_values(model, inputs, /, **options):
    with tempfile.TemporaryDirectory() as folder:
        qnnconv.convert(model, binary := Path(folder, "model.bin"), **{"cache": False, "estimate": False, **options})
        return qnnconv.run(binary, as_arrays(inputs))


def cpu_term_sizes(model, inputs):
    """The `term_sizes` of a model's outputs. Its operands are its inputs, and its matrices and filters."""
    weights = {each.name: numpy_helper.to_array(each) for each in model.graph.initializer if len(each.dims) > 1}
    weights = {name: w for name, w in weights.items() if w.dtype.kind == "f"}
    nudged = copy.deepcopy(model)

    def compute(operands):
        for each in nudged.graph.initializer:
            if each.name in weights:
                each.CopyFrom(numpy_helper.from_array(operands[each.name], each.name))
        return cpu_values(nudged, {name: operands[name] for name in inputs})

    return term_sizes(compute, weights | as_arrays(inputs))


def assert_like_cpu(got, model, inputs, tolerance=1e-2, floor=FLOOR):
    """`got` holds what the model gives on the CPU, each value judged against its own terms."""
    assert_close(got, cpu_values(model, inputs), tolerance, cpu_term_sizes(model, inputs), floor)


def check_on_htp(nodes, inputs, outputs="y", opset=21, floor=FLOOR, **constants):
    """Convert, run the binary on the emulator, and compare with the CPU."""
    model = make_model(nodes, inputs, outputs, opset, **constants)
    assert_like_cpu(htp_values(model, inputs), model, inputs, floor=floor)


def rewritten(stages, nodes, inputs, outputs="y", opset=21, floor=FLOOR, **constants):
    """The graph after some passes, once it is shown to give the CPU's values still."""
    model = make_model(nodes, inputs, outputs, opset, **constants)
    graph = translate(read_model(model), Options())
    for stage in stages:
        stage(graph, Plan(), Samples(graph))
        verify_graph(graph, stage.__name__)
    assert_like_cpu(interpret(graph, as_arrays(inputs)), model, inputs, 1e-3, floor)
    return graph


def final_graph(model, until=pipeline.STAGES[-1], **options):
    """The graph as the SDK would get it, or as an earlier stage leaves it."""
    graph, samples = pipeline.load(read_model(model), Options(**options))
    pipeline.run_stages(graph, stated_plan(Options(**options)), samples, until=until)
    return graph


def op_counts(graph):
    return Counter(tensor.op for tensor in graph.order() if tensor.inputs and tensor.op not in ("CastIn", "CastOut"))
