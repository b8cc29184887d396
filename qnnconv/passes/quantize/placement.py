"""Inserting FakeQuantize ops (QDQ pairs) round the ops that are to run in integers, and quantizing their weights."""

import functools
from collections.abc import Callable

import numpy as np

from qnnconv.graph import Graph, Tensor, Trait
from qnnconv.graph.attention import attention_at
from qnnconv.graph.encoding import Encoding
from qnnconv.graph.overrides import FLOAT
from qnnconv.options import Precision
from qnnconv.passes.quantize.exclusions import excluded_ops
from qnnconv.passes.quantize.integer_forms import FIXED_RESULTS, computes_well, selects
from qnnconv.passes.quantize.statistics import Range, Seen, softmax_ranges
from qnnconv.passes.quantize.weights import corrected_bias, quantized_weights

_FUSED = (Trait.VIEW, "Relu", "Clip", "Concat", "Pad")  # a result can be quantized after these, at no cost


def insert_qdq(
    graph: Graph,
    seen: Seen,
    precision_of: Callable[[Tensor], Precision],
    method: str,
    correct_biases: bool,
    quantize_outputs: bool = False,
) -> None:
    """Quantize an optimized graph. What the model has quantized already stays as it is."""
    excluded = excluded_ops(graph)
    order = [tensor for tensor in graph.order() if tensor.inputs and tensor not in excluded]
    asked = {y: graph.overrides[y.origin] for y in order if y.origin in graph.overrides}
    precision_of = functools.partial(_overridden, precision_of, asked)
    wanted = {y: bits for y in order if (bits := precision_of(y).activations) and y.is_float and computes_well(y, bits)}
    attention = attention_ops(order) - asked.keys()
    wanted |= {y: 16 for y in wanted if y in attention}  # which the HTP runs faster than in 8 bits
    placer = _Placer(graph, seen, method, excluded)
    for y, bits in wanted.items():
        placer.mark_result(y, bits)
    for x, bits in asked.items():
        if bits and x.op == "CastIn" and x.is_float:
            placer.mark_result(x, bits)
    for y, bits in wanted.items():
        for at, x in enumerate(y.inputs):
            placer.mark_operand(y, x, bits, is_weights=y.is_a(Trait.PRODUCT) and at == 1)
    for y in graph.outputs if quantize_outputs else ():
        placer.mark_operand(y, y.inputs[0], 16)
    observed_inputs = {y: seen.get(y.inputs[0]) for y in order if correct_biases and y.op == "Conv2d"}
    placer.insert()
    for y in order:
        if y.is_a(Trait.PRODUCT) and y.is_float and y.inputs[1].is_constant and (bits := precision_of(y).weights):
            x, w, *biases = y.inputs
            if y in wanted or (y.op == "Conv2d" and w.shape[:2] == (1, 1)):  # only these take integers beside fp16
                rounded = quantized_weights(y, bits)
                if rounded is not w and (observed := observed_inputs.get(y)):
                    biases = [corrected_bias(y, rounded, np.asarray(observed.channel_sums / observed.samples))]
                with graph.at(y.origin):
                    new = y.with_inputs(x, rounded, *biases)
                if new is not y:
                    graph.replace(y, new)
    graph.prune()


def _overridden(precision_of: Callable[[Tensor], Precision], asked: dict[Tensor, int], y: Tensor) -> Precision:
    if y not in asked:
        return precision_of(y)
    return Precision(None, None) if asked[y] == FLOAT else Precision(precision_of(y).weights or 8, asked[y])


def attention_ops(order: list[Tensor]) -> set[Tensor]:
    """Both MatMuls of each attention, its Softmax and the steps before that, if those only scale and mask."""
    found = set[Tensor]()
    for attention in filter(None, map(attention_at, order)):
        if all(step.is_a("Add", "Mul", "Div", "Select", "Reshape") for step in attention.steps):
            found.update([attention.scores, *attention.steps, attention.softmax, *attention.weighted_sums])
    return found


class _Placer:
    """Collects where the FakeQuantize ops go, and then inserts them all."""

    def __init__(self, graph: Graph, seen: Seen, method: str, excluded: set[Tensor]) -> None:
        self._graph, self._seen, self._method, self._excluded = graph, seen, method, excluded
        self._scores = softmax_ranges(graph, seen)
        self._bits: dict[Tensor, int] = {}  # of the FakeQuantize that all of a tensor's readers get
        self._narrowed: dict[Tensor, list[Tensor]] = {}  # readers that get a tensor in 8 bits although it has 16
        self._symmetric: set[Tensor] = set()

    def mark_result(self, y: Tensor, bits: int) -> None:
        while y.has_one_reader and (reader := next(iter(y.readers))).is_a(*_FUSED) and not _joins_outputs(reader):
            y = reader
        if not all(reader.op == "FakeQuantize" for reader in y.readers):
            self._bits[y] = max(bits, self._bits.get(y, 0))

    def mark_operand(self, reader: Tensor, x: Tensor, bits: int, is_weights: bool = False) -> None:
        if x.is_constant or not x.is_float:
            return
        source = x
        while not (source in self._bits or source in self._excluded) and (prior := _copied_from(source)) is not None:
            source = prior
        if source.op in ("FakeQuantize", "DequantizeLinear"):
            return
        if source not in self._bits:  # floats are quantized before they are moved about, unless others need them too
            source = x
            while (prior := _copied_from(source)) is not None and prior.has_one_reader and source.op != "Relu":
                source = prior
        if self._bits.setdefault(source, bits) > bits:
            self._narrowed.setdefault(x, []).append(reader)
        elif is_weights and bits > 8:
            self._symmetric.add(source)

    def insert(self) -> None:
        for x, readers in self._narrowed.items():
            self._graph.replace(x, x.apply("FakeQuantize", encoding=self._encoding(x, 8)), dict.fromkeys(readers))
        for x, bits in self._bits.items():
            qdq = x.apply("FakeQuantize", encoding=self._encoding(x, bits))
            self._graph.replace(x, qdq, [y for y in x.readers if y is not qdq and y not in self._excluded])

    def _encoding(self, x: Tensor, bits: int) -> Encoding:
        if bits == 16 and x.op in FIXED_RESULTS and x not in self._symmetric:
            return FIXED_RESULTS[x.op]
        low, high = self._range(x, bits)
        if x in self._symmetric:
            return Encoding.symmetric(max(-low, high), bits).with_sign(False)
        return Encoding.covering(low, high, bits)

    def _range(self, x: Tensor, bits: int) -> Range:
        if x in self._scores:
            return self._scores[x]
        if x.op in ("Softmax", "Sigmoid"):
            return 0, 1 if bits > 8 or x.op == "Sigmoid" else self._seen[x].high
        if x.op == "Gather" and x.inputs[0].is_constant:  # calibration met only some of the rows
            table = x.inputs[0].value
            return float(table.min()), float(table.max())
        is_output = any(reader.op == "CastOut" for reader in x.readers)  # whose extremes are what users look at
        low, high = self._seen[x].range(bits, "minmax" if is_output else self._method)
        if x.op == "Clip":
            return max(low, x.params["min_value"]), min(high, x.params["max_value"])
        return low, high


def _copied_from(x: Tensor) -> Tensor | None:
    """The one tensor whose codes `x` can take over."""
    data = [each for each in x.inputs if each.is_float]
    changes_values = x.op in ("Clip", "Max", "Min") or x.params.get("pad_constant_value")
    return data[0] if selects(x) and len(data) == 1 and not data[0].is_constant and not changes_values else None


def _joins_outputs(x: Tensor) -> bool:
    """Whether it is a Concat into an output. Its parts, such as boxes and scores, must not share a range."""
    if x.op != "Concat":
        return False
    while x.has_one_reader and selects(reader := next(iter(x.readers))):
        x = reader
    return any(reader.op == "CastOut" for reader in x.readers)
