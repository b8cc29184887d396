"""For chips with no fp16: lookup tables and 16-bit encodings for what other chips would compute in floats."""

import math

import numpy as np

from qnnconv.graph import Graph, Tensor, Trait
from qnnconv.graph import functions as fn
from qnnconv.graph.encoding import Encoding, requantize
from qnnconv.graph.formulas import find_formula
from qnnconv.graph.ranges import Bounds, Interval
from qnnconv.graph.rewrite import Rules, rewrite
from qnnconv.graph.types import BOOL, FLOAT32, INT32
from qnnconv.passes.canonicalize.qdq_integers import known_encoding
from qnnconv.passes.quantize.integer_forms import computes_well, selects
from qnnconv.passes.storage.codes import from_counts
from qnnconv.passes.storage.output_encodings import wanted_encodings

LOOSEST_BOUND = 128  # times the likely range; 16-bit codes then keep about as many digits as 8-bit ones would
MAX_BOUND = 1e9  # a larger one comes from a mask, or from an op that range analysis cannot bound

tables = Rules()


def avoid_floats(graph: Graph) -> None:
    _quantize_integers(graph)
    rewrite(graph, tables)
    _quantize_by_bounds(graph)


def _quantize_integers(graph: Graph) -> None:
    """FakeQuantize(Cast(n)) -> FakeQuantize(DequantizeLinear(n)), for integers n. Attention masks begin this way."""
    for cast, encoding in wanted_encodings(graph.order()).items():
        if cast.op == "Cast" and not cast.inputs[0].is_float:
            low, high = math.floor(encoding.limits[0]), math.ceil(encoding.limits[1])
            if high - low < 2**16:
                source = cast.inputs[0]
                with graph.at(cast.origin):
                    counts = source.cast(INT32) if source.dtype == BOOL else fn.clip(source.cast(INT32), low, high)
                    whole = Encoding(np.asarray(1.0), np.asarray(-low), 16, False)
                    graph.replace(cast, from_counts(counts - low if low else counts, whole))


@tables("FakeQuantize")
def look_up_function(y: Tensor) -> Tensor | None:
    """FakeQuantize(f(x)) -> Gather(table, codes of x), for a quantized x and an elementwise f with no integer form."""
    formula = find_formula(y.inputs[0], lambda step: "encoding" not in step.params)
    if formula is None or (source := known_encoding(formula.argument)) is None:
        return None
    steps = [step for step in formula.steps if step.op == "Select" or not selects(step)]
    if not steps or (len(steps) == 1 and computes_well(steps[0], max(source.bits, y.params["encoding"].bits))):
        return None
    source = source.with_sign(False)
    values = formula.at(source.dequantize(np.arange(2**source.bits)))
    table = requantize(y.graph.constant(np.nan_to_num(values), FLOAT32), y.params["encoding"])
    return fn.take(table, formula.argument.apply("QuantizeLinear", encoding=source, dtype=INT32), 0)


def _quantize_by_bounds(graph: Graph) -> None:
    """The steps inside one quantized node have no encodings. They get 16 bits over all the values they could take."""
    order = graph.order()
    wanted = wanted_encodings(order)
    intervals: dict[Tensor, Interval] = {}
    looseness: dict[Tensor, float] = {}
    for y in order:
        data = [x for x in y.inputs if x.is_float]
        if y.op in ("FakeQuantize", "DequantizeLinear") or (y.is_constant and y.encoding):
            intervals[y] = (y.encoding or y.params["encoding"]).limits
        elif y.is_float and data and all(x in intervals or x.is_constant for x in data):
            bounds = Bounds(given={x: intervals[x] for x in data if x in intervals})
            # An op that selects keeps the range of its inputs, so that it can share their encoding.
            ends = [end for x in ([y, *data] if selects(y) else [y]) for end in bounds(x)]
            loose = _looseness(y, [looseness.get(x, 1) for x in data])
            if loose is None or max(map(abs, ends)) >= MAX_BOUND:
                continue
            intervals[y], looseness[y] = (min(ends), max(ends)), loose
            if y not in wanted and known_encoding(y) is None and loose <= LOOSEST_BOUND:
                qdq = graph.insert_after(y, "FakeQuantize", encoding=Encoding.covering(*intervals[y], 16))
                intervals[qdq], looseness[qdq] = intervals[y], loose


def _looseness(y: Tensor, inputs: list[float]) -> float | None:
    """A guess at how many times wider an op's bounds are than its values will be. None if there is no guess."""
    if selects(y) or y.is_a(Trait.AVERAGES):
        return max(inputs)
    if y.op in ("Add", "Sub", "Mul"):
        return 2 * (math.prod(inputs) if y.op == "Mul" else max(inputs))
    if y.op in ("Sigmoid", "Tanh", "Softmax"):
        return 1
    if y.is_a(Trait.NORM):  # the bound is sqrt(n) standard deviations, and values reach about 4
        return min(math.sqrt(y.size if y.op == "GroupNorm" else y.shape[-1]) / 4, 32)
    if y.is_a(Trait.PRODUCT) and y.inputs[1].is_constant and not y.params.get("transpose_in1"):
        return 32 * max(inputs)
    return None
