"""Putting FakeQuantize ops round the ops that are to run in integers, and quantizing their weights."""

from collections.abc import Callable, Mapping

import numpy as np

from qnnconv.graph import Graph, Tensor
from qnnconv.graph.attention import attention_at
from qnnconv.graph.encoding import Encoding
from qnnconv.options import Precision
from qnnconv.passes.quantize.brittle import exact_ops
from qnnconv.passes.quantize.integer_forms import FIXED_RESULTS, computes_well, selects
from qnnconv.passes.quantize.statistics import Range, Statistics, softmax_ranges
from qnnconv.passes.quantize.weight_forms import PRODUCTS
from qnnconv.passes.quantize.weights import corrected_bias, quantized_weights

_FUSED = ("Relu", "Clip", "Reshape", "Transpose", "Concat", "Pad")  # a result is snapped after these, at no cost


def assign(
    graph: Graph,
    seen: Mapping[Tensor, Statistics],
    precision_of: Callable[[Tensor], Precision],
    method: str = "minmax",
    correct_biases: bool = False,
    snap_outputs: bool = False,
) -> None:
    """For an optimised graph, in which what is quantized already stays as it is. `seen` comes from `observe`."""
    exact = exact_ops(graph)
    order = [tensor for tensor in graph.order() if tensor.inputs and tensor not in exact]
    wanted = {y: bits for y in order if (bits := precision_of(y).activations) and y.is_float and computes_well(y, bits)}
    wanted |= {y: 16 for y in attention_ops(order) if y in wanted}  # which the HTP runs faster than in 8 bits
    placer = _Placer(graph, seen, method, exact)
    for y, bits in wanted.items():
        placer.hold_result(y, bits)
    for y, bits in wanted.items():
        for at, x in enumerate(y.inputs):
            if x.is_float and not x.is_constant:
                placer.hold_operand(y, x, bits, is_weights=y.op in PRODUCTS and at == 1)
    for y in graph.outputs if snap_outputs else ():
        if y.inputs[0].is_float and not y.inputs[0].is_constant:
            placer.hold_operand(y, y.inputs[0], 16)
    means = {y: _input_means(y, seen) for y in order if correct_biases and y.op == "Conv2d"}
    placer.insert_snaps()
    for y in order:
        if y.op in PRODUCTS and y.is_float and y.inputs[1].is_constant and (bits := precision_of(y).weights):
            x, w, *biases = y.inputs
            if y in wanted or (y.op == "Conv2d" and w.shape[:2] == (1, 1)):  # beside fp16, only those have such a form
                rounded, mean = quantized_weights(y, bits), means.get(y)
                biases = [corrected_bias(y, rounded, mean)] if mean is not None and rounded is not w else biases
                with graph.at(y.origin):
                    new = y.with_inputs(x, rounded, *biases)
                if new is not y:
                    graph.replace(y, new)
    graph.prune()


def attention_ops(order: list[Tensor]) -> set[Tensor]:
    """Both MatMuls of each attention, its Softmax and the steps before that, if those only scale and mask."""
    found = set[Tensor]()
    for attention in filter(None, map(attention_at, order)):
        if all(step.is_a("Add", "Mul", "Div", "Select", "Reshape") for step in attention.steps):
            found.update([attention.scores, *attention.steps, attention.softmax, *attention.weighted_sums])
    return found


def _input_means(conv: Tensor, seen: Mapping[Tensor, Statistics]) -> "np.ndarray | None":
    statistics = seen.get(conv.inputs[0])
    return None if statistics is None else np.asarray(statistics.channel_sums / statistics.samples)


class _Placer:
    def __init__(self, graph: Graph, seen: Mapping[Tensor, Statistics], method: str, exact: set[Tensor]) -> None:
        self._graph, self._seen, self._method, self._exact = graph, seen, method, exact
        self._scores = softmax_ranges(graph, seen)
        self._held: dict[Tensor, int] = {}  # the bits of the FakeQuantize that all of a tensor's readers get
        self._narrowed: dict[Tensor, list[Tensor]] = {}  # readers that get a tensor in 8 bits although it has 16
        self._symmetric: set[Tensor] = set()

    def hold_result(self, y: Tensor, bits: int) -> None:
        while y.has_one_reader and (reader := next(iter(y.readers))).op in _FUSED and not _joins_outputs(reader):
            y = reader
        if not all(reader.op == "FakeQuantize" for reader in y.readers):
            self._held[y] = max(bits, self._held.get(y, 0))

    def hold_operand(self, reader: Tensor, x: Tensor, bits: int, is_weights: bool = False) -> None:
        source = x
        while source not in self._held and source not in self._exact and (earlier := _copied_from(source)) is not None:
            source = earlier
        if source.op in ("FakeQuantize", "DequantizeLinear"):
            return
        if source not in self._held:  # floats are quantized before they are moved about, unless others need them too
            source = x
            while (earlier := _copied_from(source)) is not None and earlier.has_one_reader:
                source = earlier
        if self._held.setdefault(source, bits) > bits:
            self._narrowed.setdefault(x, []).append(reader)
        elif is_weights and bits > 8:
            self._symmetric.add(source)

    def insert_snaps(self) -> None:
        graph = self._graph
        for x, readers in self._narrowed.items():
            graph.replace(x, x.apply("FakeQuantize", encoding=self._encoding(x, 8)), dict.fromkeys(readers))
        for x, bits in self._held.items():
            readers = [reader for reader in x.readers if reader not in self._exact]
            snap = x.apply("FakeQuantize", encoding=self._encoding(x, bits))
            graph.replace(x, snap, [reader for reader in readers if reader is not snap])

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
    """Boxes and scores that are joined only to be handed out must not share a range."""
    if x.op != "Concat":
        return False
    while x.has_one_reader and selects(reader := next(iter(x.readers))):
        x = reader
    return any(reader.op == "CastOut" for reader in x.readers)
