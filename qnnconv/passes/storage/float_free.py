"""Integer stand-ins, for chips with no fp16, for what other chips would compute in floats."""

import math
from typing import NamedTuple

import numpy as np

from qnnconv.graph import Array, Graph, Tensor, Trait
from qnnconv.graph import functions as fn
from qnnconv.graph.encoding import Encoding, requantize
from qnnconv.graph.ops import OPS, Kind
from qnnconv.graph.rewrite import Rules, rewrite
from qnnconv.graph.types import BOOL, FLOAT32, INT32
from qnnconv.passes.canonicalize.qdq_integers import held_encoding
from qnnconv.passes.quantize.integer_forms import computes_well, selects
from qnnconv.passes.storage.codes import from_counts
from qnnconv.passes.storage.output_encodings import wanted_encodings

MAX_FORMULA = 64  # ops
LOOSEST_BOUND = 128  # times the likely range; 16-bit codes then keep about as many digits as 8-bit ones would
AVERAGING = ("PoolAvg2d", "ReduceMean", "ResizeBilinear")

tables = Rules()


def avoid_floats(graph: Graph) -> None:
    _quantize_integers(graph)
    rewrite(graph, tables)
    _snap_by_bounds(graph)


def _quantize_integers(graph: Graph) -> None:
    """A Cast to floats whose result is quantized, as attention masks begin."""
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
    """Any elementwise function of one quantized tensor is a table with an entry for each of its codes."""
    x, formula = _formula(y.inputs[0])
    held = None if x is None else held_encoding(x)
    if x is None or held is None or x.shape != y.shape:
        return None
    steps = [step for step in formula if not (selects(step) and step.op != "Select")]
    if not steps or (len(steps) == 1 and computes_well(steps[0], max(held.bits, y.params["encoding"].bits))):
        return None
    held = held.with_sign(False)
    values: dict[Tensor, Array] = {x: held.dequantize(np.arange(2**held.bits))}
    for step in formula:
        inputs = [values[each] if each in values else np.asarray(each.value.flat[0]) for each in step.inputs]
        values[step] = OPS[step.op].run(inputs, step.params, step.dtype)
    table = requantize(y.graph.constant(np.nan_to_num(values[y.inputs[0]]), FLOAT32), y.params["encoding"])
    return fn.take(table, x.apply("QuantizeLinear", encoding=held, dtype=INT32), 0)


def _formula(end: Tensor) -> tuple[Tensor | None, list[Tensor]]:
    """The one tensor that `end` is an elementwise function of, and the ops on the way, each after its inputs."""
    sources, steps = set[Tensor](), dict[Tensor, None]()

    def visit(x: Tensor, reach: int) -> None:
        if x in steps or x.scalar is not None:
            return
        if not reach or not x.inputs or OPS[x.op].kind is not Kind.ELEMENTWISE or "encoding" in x.params:
            sources.add(x)
        elif len(sources) < 2:
            for each in x.inputs:
                visit(each, reach - 1)
            steps[x] = None

    visit(end, MAX_FORMULA)
    return sources.pop() if len(sources) == 1 else None, list(steps)


class _Bounds(NamedTuple):
    low: float
    high: float
    looseness: float = 1  # a guess at how much wider they are than the values will be


def _snap_by_bounds(graph: Graph) -> None:
    """The steps inside one quantized node have no encodings. They get 16 bits over all the values they could take."""
    order = graph.order()
    wanted, known = wanted_encodings(order), dict[Tensor, _Bounds]()
    for tensor in order:
        if tensor.op in ("FakeQuantize", "DequantizeLinear") or (tensor.is_constant and tensor.encoding):
            known[tensor] = _Bounds(*(tensor.encoding or tensor.params["encoding"]).limits)
        elif tensor.is_float and tensor.inputs and (bounds := _bounds(tensor, known)) is not None:
            known[tensor] = bounds
            if tensor not in wanted and held_encoding(tensor) is None and bounds.looseness <= LOOSEST_BOUND:
                readers = list(tensor.readers)
                snap = tensor.apply("FakeQuantize", encoding=Encoding.covering(bounds.low, bounds.high, 16))
                graph.replace(tensor, snap, [reader for reader in readers if reader is not snap])
                known[snap] = bounds


def _bounds(y: Tensor, known: dict[Tensor, _Bounds]) -> _Bounds | None:
    data = [x for x in y.inputs if x.is_float]
    if not data or any(x not in known and not x.is_constant for x in data):
        return None
    each = [known.get(x) or _Bounds(float(x.value.min()), float(x.value.max())) for x in data]
    first, looseness = each[0], max(bounds.looseness for bounds in each)
    largest = [max(-bounds.low, bounds.high) for bounds in each]
    if selects(y) or y.op in AVERAGING:
        ends = [end for bounds in each for end in bounds[:2]]
        ends += [y.params[key] for key in ("pad_constant_value", "min_value", "max_value") if key in y.params]
    elif y.op in ("Add", "Sub", "Mul"):
        ends = [float(OPS[y.op].evaluate(a, b)) for a in first[:2] for b in each[1][:2]]
        looseness = 2 * (first.looseness * each[1].looseness if y.op == "Mul" else looseness)
    elif y.op in ("Sigmoid", "Tanh", "Softmax"):
        ends, looseness = [-float(y.op == "Tanh"), 1.0], 1
    elif y.is_a(Trait.NORM):
        spread = math.sqrt(y.inputs[0].size if y.op == "GroupNorm" else y.shape[-1])
        ends, looseness = [sign * (spread * largest[1] + largest[2]) for sign in (-1, 1)], min(spread / 4, 32)
    elif y.is_a(Trait.PRODUCT) and y.inputs[1].is_constant and not y.params.get("transpose_in1"):
        gain = float(abs(y.inputs[1].value).reshape(-1, y.shape[-1]).sum(0).max())
        ends, looseness = [sign * (gain * largest[0] + sum(largest[2:])) for sign in (-1, 1)], looseness * 32
    else:
        return None
    return _Bounds(min(ends), max(ends), looseness) if max(map(abs, ends)) < 1e9 else None
