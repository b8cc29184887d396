"""Writing a quantized graph's encodings as AIMET's JSON, version 2.0.0, under the model's own names."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from qnnconv.errors import Origin
from qnnconv.files import replacing
from qnnconv.frontend.reader import Model
from qnnconv.frontend.topology import origin_of
from qnnconv.graph import Graph, Tensor
from qnnconv.graph.encoding import Encoding
from qnnconv.lower.quantized.forms import selects
from qnnconv.lower.quantized.weights import PRODUCTS
from qnnconv.quantize.aimet import output_axis
from qnnconv.quantize.placement import Precision, attention_ops
from qnnconv.quantize.weights import BLOCK, per_channel, weight_blocks

_WEIGHTED_NODES = ("Conv", "ConvTranspose", "MatMul", "Gemm")


def save_encodings(
    graph: Graph, model: Model, precisions: Mapping[Origin | None, Precision], left_out: set[Tensor], path: Path
) -> None:
    """`graph` has its Snaps but is not rewritten, so its tensors still have the model's names."""
    entries = [*_activations(graph, left_out), *_weights(graph, model, precisions)]
    with replacing(path) as draft:
        draft.write_text(json.dumps({"version": "2.0.0", "encodings": entries}, indent=1) + "\n", encoding="utf-8")


def _entry(name: str, encoding: Encoding) -> dict[str, Any]:
    entry = {"name": name, "output_dtype": f"{'' if encoding.signed else 'u'}int{encoding.bits}"}
    return entry | {
        "y_scale": encoding.scale.squeeze().tolist(),
        "y_zero_point": encoding.zero_point.squeeze().tolist(),
    }


def fused_away(graph: Graph, simplified: Graph) -> set[Tensor]:
    """Tensors inside a formula, or between a layer and its factors. An encoding would keep them from being fused."""
    order, remaining = graph.order(), {y.origin for y in simplified.order() if not y.is_constant}
    masking = attention_ops(order)  # rewritten too, but not into one op
    for y in reversed(order):
        if y in masking and y.op not in PRODUCTS:
            masking.update(x for x in y.inputs if x.is_float)
    hidden = {y for y in order if y.inputs and y.origin not in remaining and y not in masking and not selects(y)}
    for y in order:
        if y.op in PRODUCTS:
            while y.has_one_reader and (step := _next_factor(y)) is not None:
                hidden.update((y, *step[:-1]))
                y = step[-1]
            hidden.discard(y)
    return hidden


def _next_factor(x: Tensor) -> list[Tensor] | None:
    """The way to a bias or a factor that follows `x`, through any changes of layout."""
    way = [next(iter(x.readers))]
    while way[-1].op in ("Reshape", "Transpose") and way[-1].has_one_reader:
        way.append(next(iter(way[-1].readers)))
    y = way[-1]
    is_factor = y.op in ("Add", "Sub", "Mul", "Div") and any(
        c.is_constant and c.size in (1, *y.shape) for c in y.inputs
    )
    return way if is_factor else None


def _activations(graph: Graph, left_out: set[Tensor]) -> Iterator[dict[str, Any]]:
    done = set[Tensor]()
    for name, x in graph.named.items():
        if x in left_out or x.is_constant or x.op == "Snap":
            continue
        snap = _snap_of(x)
        if snap is not None and snap not in done:
            done.add(snap)
            yield _entry(name, snap.params["encoding"])


def _snap_of(x: Tensor) -> Tensor | None:
    """It may stand before or after the changes of layout round a convolution."""
    while x.has_one_reader and (reader := next(iter(x.readers))).op in ("Reshape", "Transpose", "Pad", "Snap"):
        if (x := reader).op == "Snap":
            return x
    while x.op in ("Reshape", "Transpose", "Pad"):
        x = x.inputs[0]
    return next((y for y in (x, *x.readers) if y.op == "Snap"), None)


def _weights(graph: Graph, model: Model, precisions: Mapping[Origin | None, Precision]) -> Iterator[dict[str, Any]]:
    """Rewrites fold factors into weights, so the scales are those of the weights as the model stores them."""
    done = set[str]()
    for node in model.proto.graph.node:
        name = node.input[1] if node.op_type in _WEIGHTED_NODES else ""
        w: Tensor | None = graph.named.get(name)
        bits, activations = precisions.get(origin_of(node), (None, None))
        if w is None or name in done or not (bits and w.is_constant and w.is_float) or w.encoding or w.rank < 2:
            continue
        axis, is_matrix = output_axis(node, w.rank), w.size == w.shape[0] * w.shape[1]
        is_matrix = is_matrix and not any(each.name == "group" and each.i > 1 for each in node.attribute)
        if not (activations or is_matrix):
            continue
        done.add(name)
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
