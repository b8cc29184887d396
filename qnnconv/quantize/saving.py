"""Writing a quantized graph's encodings as AIMET's JSON, version 2.0.0, under the model's own names."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from qnnconv.files import replacing
from qnnconv.frontend.reader import Model
from qnnconv.graph import Graph, Tensor
from qnnconv.graph.encoding import Encoding
from qnnconv.lower.quantized.weights import PRODUCTS
from qnnconv.quantize.aimet import output_axis
from qnnconv.quantize.weights import BLOCK, per_channel, weight_blocks

_WEIGHTED_NODES = ("Conv", "ConvTranspose", "MatMul", "Gemm")


def save_encodings(graph: Graph, model: Model, path: Path) -> None:
    entries = [*_activations(graph), *_weights(graph, model)]
    with replacing(path) as draft:
        draft.write_text(json.dumps({"version": "2.0.0", "encodings": entries}, indent=1) + "\n", encoding="utf-8")


def _entry(name: str, encoding: Encoding) -> dict[str, Any]:
    entry = {"name": name, "output_dtype": f"{'' if encoding.signed else 'u'}int{encoding.bits}"}
    return entry | {
        "y_scale": encoding.scale.squeeze().tolist(),
        "y_zero_point": encoding.zero_point.squeeze().tolist(),
    }


def _activations(graph: Graph) -> Iterator[dict[str, Any]]:
    """Those that are still computed whole. What is inside a fused formula, or split by head, has no one name."""
    live, inputs = set(graph.order()), {x.name for x in graph.inputs}
    for name, x in graph.named.items():
        while x not in live and (x.successor is not None or x.op in ("Reshape", "Transpose", "Slice")):
            x = x.inputs[0] if x.successor is None else x.successor
        while (
            x in live and x.has_one_reader and (reader := next(iter(x.readers))).op in ("Reshape", "Transpose", "Pad")
        ):
            x = reader
        snap = next((y for y in (x, *x.readers) if y in live and y.op == "Snap"), None)
        if snap is not None and (name in inputs or not x.is_constant):
            yield _entry(name, snap.params["encoding"])


def _weights(graph: Graph, model: Model) -> Iterator[dict[str, Any]]:
    """Rewrites fold factors into weights, so the scales are those of the weights as the model stores them."""
    held = [x.inputs[1].encoding for x in graph.order() if x.op in PRODUCTS and x.inputs[1].is_constant]
    if not any(held):
        return
    bits, done = min(each.bits for each in held if each), set[str]()
    for node in model.proto.graph.node:
        name = node.input[1] if node.op_type in _WEIGHTED_NODES else ""
        w: Tensor | None = graph.named.get(name)
        if w is None or name in done or not (w.is_constant and w.is_float) or w.rank < 2:
            continue
        done.add(name)
        axis, is_matrix = output_axis(node, w.rank), w.size == w.shape[0] * w.shape[1]
        is_matrix = is_matrix and not any(each.name == "group" and each.i > 1 for each in node.attribute)
        if bits == 4 and is_matrix and w.shape[1 - axis] % BLOCK == 0:
            matrix = w.value.reshape(w.shape[:2])
            scale = weight_blocks(matrix if axis else matrix.T)
            scale = (scale if axis else scale.T).reshape(scale.shape[:: 1 if axis else -1] + w.shape[2:])
            yield {
                "name": name,
                "output_dtype": "int4",
                "y_scale": scale.tolist(),
                "axis": 1 - axis,
                "block_size": BLOCK,
            }
        else:
            yield _entry(name, per_channel(w.value, axis, bits if is_matrix else 8)) | {"axis": axis}
