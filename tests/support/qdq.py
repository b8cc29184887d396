"""Quantized models for tests, made by ONNX Runtime's own quantizer."""

import tempfile
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnxruntime import quantization
from onnxruntime.quantization import QuantFormat, QuantType

from support import as_arrays, cpu_values, final_graph, htp_values, make_model

onnxruntime.set_default_logger_severity(3)

TYPES = {"u8": QuantType.QUInt8, "s8": QuantType.QInt8, "u16": QuantType.QUInt16, "s16": QuantType.QInt16}
TYPES["s4"] = QuantType.QInt4


class _OneSample(quantization.CalibrationDataReader):
    def __init__(self, inputs):
        self.samples = iter([as_arrays(inputs)])

    def get_next(self):
        return next(self.samples, None)


def through_file(quantizer, model, *arguments, **options):
    with tempfile.TemporaryDirectory() as folder:
        onnx.save(onnx.shape_inference.infer_shapes(model), source := Path(folder, "float.onnx"))
        quantizer(source, target := Path(folder, "quantized.onnx"), *arguments, **options)
        return onnx.load(target)


def quantized(nodes, inputs, outputs="y", activations="u8", weights="s8", form="QDQ", per_channel=True, **constants):
    """Every node is quantized, with the ranges that these very inputs give."""
    model = make_model(nodes, inputs, outputs, **constants)
    for index, node in enumerate(model.graph.node):
        node.name = f"{node.op_type}_{index}"
    return through_file(
        quantization.quantize_static,
        model,
        _OneSample(inputs),
        quant_format=QuantFormat[form],
        activation_type=TYPES[activations],
        weight_type=TYPES[weights],
        per_channel=per_channel,
        op_types_to_quantize=sorted({node.op_type for node in model.graph.node}),
        extra_options={"ForceQuantizeNoInputCheck": True},
    )


def on_grid(model, inputs):
    """The inputs as the model's first nodes would round them, so that a near tie there decides nothing."""
    stored = {each.name: onnx.numpy_helper.to_array(each) for each in model.graph.initializer}
    scales = {node.input[0]: stored[node.input[1]] for node in model.graph.node if node.op_type == "QuantizeLinear"}
    return {name: np.rint(x / scales[name]) * scales[name] if name in scales else x for name, x in inputs.items()}


def errors(model, inputs, **options):
    """Each output's largest difference from the CPU's, as a share of its range."""
    expected, got = cpu_values(model, inputs), htp_values(model, inputs, **options)
    return {
        name: float(abs(got[name].astype(float) - want).max() / (np.ptp(np.append(want, 0).astype(float)) or 1))
        for name, want in expected.items()
    }


def lowered(model, **options):
    return [x for x in final_graph(model, **options).order() if x.inputs]


def in_floats(model, **options):
    """The ops that compute in fp16."""
    return [x.op for x in lowered(model, **options) if x.is_float and x.op != "Dequantize"]
