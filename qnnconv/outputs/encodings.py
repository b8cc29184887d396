"""Writing a quantized graph's encodings as AIMET's JSON, version 2.0.0, under the model's own names."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from qnnconv import pipeline
from qnnconv.errors import Origin
from qnnconv.frontend.reader import Model
from qnnconv.frontend.topology import origin_of
from qnnconv.frontend.translate import translate
from qnnconv.graph import Graph, Tensor, Trait
from qnnconv.graph.encoding import Encoding
from qnnconv.options import Options, Precision
from qnnconv.passes.canonicalize import canonicalize
from qnnconv.passes.optimize import optimize
from qnnconv.passes.plan import Plan
from qnnconv.passes.quantize.aimet import output_axis
from qnnconv.passes.quantize.calibrating import calibrate
from qnnconv.passes.quantize.groups import layer_precisions
from qnnconv.passes.quantize.integer_forms import selects
from qnnconv.passes.quantize.placement import attention_ops, insert_qdq
from qnnconv.passes.quantize.statistics import observe
from qnnconv.passes.quantize.weights import BLOCK, block_scales, per_channel
from qnnconv.samples.samples import Samples

_WEIGHTED_NODES = ("Conv", "ConvTranspose", "MatMul", "Gemm")


def save_encodings(model: Model, options: Options, plan: Plan, samples: Samples, draft: Path) -> None:
    """Few of the model's tensors survive the rewrites, so the graph as translated is quantized too."""
    graph = translate(model, options)
    rewritten, _ = graph.copy()
    pipeline.run_stages(rewritten, plan, samples, until=canonicalize)
    left_out = _fused_away(graph, rewritten)
    pipeline.run_stages(rewritten, plan, samples, until=optimize)
    _, method = calibrate(rewritten, plan, samples)
    precision_of = layer_precisions(rewritten, plan)
    chosen = {y.origin: precision_of(y) for y in rewritten.order() if y.inputs}
    precisions: dict[Origin | None, Precision] = {}
    last = next(iter(chosen.values()))
    for y in (y for y in graph.order() if y.inputs):
        last = precisions[y.origin] = chosen.get(y.origin, last)  # a node that was folded away goes with its layer
    seen = observe(graph, samples) if any(each.activations for each in precisions.values()) else {}
    integer_only = bool(seen) and not plan.soc.fp16
    insert_qdq(graph, seen, lambda y: precisions[y.origin]._replace(weights=None), method, False, integer_only)
    entries = [*_activations(graph, left_out), *_weights(graph, model, precisions)]
    draft.write_text(json.dumps({"version": "2.0.0", "encodings": entries}, indent=1) + "\n", encoding="utf-8")


def _entry(name: str, encoding: Encoding) -> dict[str, Any]:
    dtype = f"{'' if encoding.signed else 'u'}int{encoding.bits}"
    scale, zero_point = encoding.scale.squeeze().tolist(), encoding.zero_point.squeeze().tolist()
    return {"name": name, "output_dtype": dtype, "y_scale": scale, "y_zero_point": zero_point}


def _fused_away(graph: Graph, simplified: Graph) -> set[Tensor]:
    """Tensors inside a formula, or between a layer and its factors. An encoding would keep them from being fused."""
    order = graph.order()
    remaining = {y.origin for y in simplified.order() if not y.is_constant}
    masking = attention_ops(order)  # rewritten too, but not into one op
    for y in reversed(order):
        if y in masking and not y.is_a(Trait.PRODUCT):
            masking.update(x for x in y.inputs if x.is_float)
    hidden = {y for y in order if y.inputs and y.origin not in remaining and y not in masking and not selects(y)}
    for y in order:
        if y.is_a(Trait.PRODUCT):
            while y.has_one_reader and (step := _next_factor(y)) is not None:
                hidden.update((y, *step[:-1]))
                y = step[-1]
            hidden.discard(y)
    return hidden


def _next_factor(x: Tensor) -> list[Tensor] | None:
    """The way to a bias or a factor that follows `x`, through any changes of layout."""
    way = [next(iter(x.readers))]
    while way[-1].is_a(Trait.VIEW) and way[-1].has_one_reader:
        way.append(next(iter(way[-1].readers)))
    y = way[-1]
    has_vector = any(c.is_constant and c.size in (1, *y.shape) for c in y.inputs)
    return way if has_vector and y.is_a("Add", "Sub", "Mul", "Div") else None


def _activations(graph: Graph, left_out: set[Tensor]) -> Iterator[dict[str, Any]]:
    done = set[Tensor]()
    for name, x in graph.named.items():
        if x in left_out or x.is_constant or x.op == "FakeQuantize":
            continue
        qdq = _qdq_of(x)
        if qdq is not None and qdq not in done:
            done.add(qdq)
            yield _entry(name, qdq.params["encoding"])


def _qdq_of(x: Tensor) -> Tensor | None:
    """The tensor's FakeQuantize, which may stand before or after the changes of layout round a convolution."""
    while x.has_one_reader and (reader := next(iter(x.readers))).is_a(Trait.VIEW, "Pad", "FakeQuantize"):
        if reader.op == "FakeQuantize":
            return reader
        x = reader
    x = x.before(Trait.VIEW, "Pad")
    return next((y for y in (x, *x.readers) if y.op == "FakeQuantize"), None)


def _weights(graph: Graph, model: Model, precisions: Mapping[Origin | None, Precision]) -> Iterator[dict[str, Any]]:
    """Rewrites fold factors into weights, so the scales are those of the weights as the model stores them."""
    done = set[str]()
    for node in model.proto.graph.node:
        name = node.input[1] if node.op_type in _WEIGHTED_NODES else ""
        w: Tensor | None = graph.named.get(name)
        bits, activations = precisions.get(origin_of(node), (None, None))
        if w is None or name in done or not (bits and w.is_constant and w.is_float) or w.encoding or w.rank < 2:
            continue
        axis = output_axis(node, w.rank)
        is_grouped = any(each.name == "group" and each.i > 1 for each in node.attribute)
        is_matrix = w.size == w.shape[0] * w.shape[1] and not is_grouped
        if not (activations or is_matrix):
            continue
        done.add(name)
        if bits == 4 and is_matrix and w.shape[1 - axis] % BLOCK == 0:
            scale = block_scales(w.value, 1 - axis).tolist()
            yield {"name": name, "output_dtype": "int4", "y_scale": scale, "axis": 1 - axis, "block_size": BLOCK}
        else:
            yield _entry(name, per_channel(w.value, axis, bits if is_matrix else 8)) | {"axis": axis}
