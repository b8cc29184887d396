"""Our quantizer against ONNX Runtime's followed by the peer, from the same calibration data.

    python benchmarks/quantization.py CASES RESULTS [--models NAME...] [--only ours peer] [--chart FILE.svg]

CASES has a folder for each model, with model.onnx, calibration.npz and inputs.npz, as models/recipes.py writes them.
SNR is measured on inputs.npz, which neither quantizer sees. Each figure is kept in RESULTS, and measured only once.
"""

import argparse
import json
import logging
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # before anything imports ONNX Runtime

import numpy as np
import onnx
import onnxruntime as ort
import peer
from onnxruntime import quantization
from onnxruntime.quantization.execution_providers import qnn
from onnxruntime.tools.onnx_model_utils import make_input_shape_fixed

import qnnconv
from qnnconv.samples.snr import snr_db

MODELS = ["resnet50", "minilm", "vit_base", "ocr_rec"]
PRECISIONS = {"ours": ["w8a8", "w8a16", "fp16", "auto"], "peer": ["w8a8", "w8a16"]}
TARGET_DB = 20
PEER_SECONDS = 600


class Samples(quantization.CalibrationDataReader):
    def __init__(self, case):
        stacked = dict(np.load(case / "calibration.npz"))
        self.samples = (dict(zip(stacked, arrays)) for arrays in zip(*stacked.values()))

    def get_next(self):
        return next(self.samples, None)


def soften_masks(model):
    """With the lowest float as a mask, ONNX Runtime's quantizer would leave the scores no codes."""
    attributes = [each.t for node in model.graph.node for each in node.attribute if each.HasField("t")]
    for tensor in (*model.graph.initializer, *attributes):
        value = onnx.numpy_helper.to_array(tensor)
        if value.dtype == np.float32 and value.size == 1 and value.item() < -1e30:
            tensor.CopyFrom(onnx.numpy_helper.from_array(np.full_like(value, -100), tensor.name))


def quantize_with_ort(case, precision, inputs, path):
    model = onnx.load(case / "model.onnx")
    for name, array in inputs.items():
        make_input_shape_fixed(model.graph, name, array.shape)
    soften_masks(model)
    if next(each.version for each in model.opset_import if not each.domain) < 17:  # for LayerNormalization as one op
        model = onnx.version_converter.convert_version(model, 17)
    onnx.save(model, path)
    quantization.quant_pre_process(path, path, skip_symbolic_shape=True)
    model = onnx.load(path)
    del model.metadata_props[:]  # the next step fails on those that the last one left
    onnx.save(model, path)
    qnn.qnn_preprocess_model(path, path, fuse_layernorm=True)
    activations = quantization.QuantType.QUInt8 if precision == "w8a8" else quantization.QuantType.QUInt16
    norms = [node for node in onnx.load(path).graph.node if node.op_type == "LayerNormalization"]
    unsigned = [{"quant_type": quantization.QuantType.QUInt8, "symmetric": False}]  # the peer refuses signed gains
    config = qnn.get_qnn_qdq_config(
        path,
        Samples(case),
        activation_type=activations,
        weight_type=quantization.QuantType.QInt8,
        per_channel=True,
        init_overrides={norm.input[1]: unsigned for norm in norms},
    )
    quantization.quantize(path, path, config)


def convert_with_peer(case, precision, inputs, folder):
    quantize_with_ort(case, precision, inputs, model := folder / "quantized.onnx")
    built, failure = [], ""
    for level in "123":
        (folder / level).mkdir()
        command = [sys.executable, peer.__file__, model, folder / level, level]
        done = subprocess.run(command, capture_output=True, text=True, timeout=PEER_SECONDS, check=False)
        if done.returncode:
            failure = done.stderr
        else:
            built.append((*peer.estimate(folder / level), level))
    if not built:
        raise RuntimeError(f"the peer cannot convert {case.name} in {precision}: {failure}")
    cycles, uncosted, level = min(built)
    outputs = peer.session(folder / level / "peer_ctx.onnx", {}, {}).run(None, inputs)
    return outputs, {"cycles": cycles, "uncosted_ops": uncosted, "level": int(level)}


def convert_with_ours(case, precision, inputs, folder):
    options = {} if precision == "fp16" else {"precision": precision, "calibration": case / "calibration.npz"}
    result = qnnconv.convert(
        case / "model.onnx",
        folder / "model.bin",
        soc="SA8255",
        input_shapes={name: array.shape for name, array in inputs.items()},
        min_snr=TARGET_DB if precision == "auto" else -100,  # a ruined output is a figure too
        cache=False,
        **options,
    )
    facts = {"cycles": result.estimate.cycles, "uncosted_ops": result.estimate.uncosted_ops}
    outputs = qnnconv.run(folder / "model.bin", inputs).values()
    return outputs, facts | {"held_out_snr_db": result.snr_db, "notes": result.notes}


def measure(case, tool, precision, results):
    file = results / f"{case.name}.{tool}.{precision}.json"
    if not file.exists():
        inputs, start = dict(np.load(case / "inputs.npz")), time.process_time()
        with tempfile.TemporaryDirectory() as folder:
            convert = convert_with_ours if tool == "ours" else convert_with_peer
            outputs, facts = convert(case, precision, inputs, Path(folder))
        facts["main_process_seconds"] = round(time.process_time() - start, 1)
        expected = ort.InferenceSession(case / "model.onnx", providers=["CPUExecutionProvider"]).run(None, inputs)
        facts["snr_db"] = min(map(snr_db, expected, outputs))
        file.write_text(json.dumps(facts))
    return json.loads(file.read_text())


def draw(figures, path):
    import matplotlib.pyplot as plt

    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "qnnconv", "font.size": 9})
    models = list(dict.fromkeys(model for model, _, _ in figures))
    chart, panels = plt.subplots(-(-len(models) // 2), 2, figsize=(8, 6), layout="constrained", sharey=True)
    styles = {"ours": ("qnnconv", "#0072b2", "o"), "peer": ("ONNX Runtime", "#d55e00", "s")}
    for model, panel in zip(models, panels.flat):
        panel.axhline(TARGET_DB, color="grey", linewidth=0.7, linestyle=":")
        for tool, (label, colour, marker) in styles.items():
            points = {
                p: (f["cycles"] / 1e6, f["snr_db"]) for (m, t, p), f in figures.items() if (m, t) == (model, tool)
            }
            if auto := points.pop("auto", None):
                ring = {"color": "#009e73", "markersize": 11, "fillstyle": "none"}
                panel.plot(*auto, "D", **ring, label=f"qnnconv, auto at {TARGET_DB} dB")
            panel.plot(*zip(*points.values()), color=colour, marker=marker, linewidth=0.7, label=label)
            for precision, point in points.items():
                offset = (-3, -14) if tool == "peer" else (-12, -1)
                panel.annotate(precision, point, offset, textcoords="offset points", color=colour, ha="right")
        panel.set(title=model, xlabel="estimated cycles, millions", ylabel="SNR, dB")
        panel.set_xlim(0, panel.get_xlim()[1] * 1.15)
        panel.margins(y=0.15)
        panel.spines[["top", "right"]].set_visible(False)
    chart.legend(*panels.flat[0].get_legend_handles_labels(), loc="outside upper center", ncols=3, frameon=False)
    chart.savefig(path, metadata={"Date": None})


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", type=Path)
    parser.add_argument("results", type=Path)
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument("--only", nargs="+", choices=list(PRECISIONS), default=list(PRECISIONS))
    parser.add_argument("--chart", type=Path)
    args = parser.parse_args()
    logging.getLogger().setLevel(logging.ERROR)
    args.results.mkdir(parents=True, exist_ok=True)
    figures = {}
    print("| Model | Precision | Tool | Estimated cycles | Uncosted ops | SNR, dB |\n|---|---|---|--:|--:|--:|")
    for model in args.models:
        for precision in PRECISIONS["ours"]:
            for tool in (each for each in args.only if precision in PRECISIONS[each]):
                found = figures[model, tool, precision] = measure(args.cases / model, tool, precision, args.results)
                cells = model, precision, tool, f"{found['cycles']:,}", found["uncosted_ops"], found["snr_db"]
                print("|", " | ".join(map(str, cells)), "|", flush=True)
    if args.chart:
        draw(figures, args.chart)


if __name__ == "__main__":
    main()
