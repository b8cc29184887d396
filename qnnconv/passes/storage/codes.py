"""QuantizeLinear and DequantizeLinear within the graph, where the model computes with the integer codes."""

import numpy as np

from qnnconv.graph import Tensor
from qnnconv.graph.encoding import Encoding
from qnnconv.graph.rewrite import Rules
from qnnconv.graph.types import FLOAT32, INT32
from qnnconv.passes.canonicalize import qdq_integers
from qnnconv.passes.legalize import decompose
from qnnconv.passes.quantize.integer_forms import whole_bytes

rules = Rules(qdq_integers.rules, decompose.rules)


@rules("DequantizeLinear")
def read_computed_codes(real: Tensor) -> Tensor | None:
    """DequantizeLinear(q) -> FakeQuantize(Cast(q) * scale). A graph input with no other use just takes the encoding."""
    integers, encoding = real.inputs[0], real.params["encoding"]
    is_input = integers.op == "CastIn" and integers.has_one_reader and integers.inputs[0].has_one_reader
    if is_input and encoding.dtype == integers.inputs[0].dtype:
        return None
    held = whole_bytes(encoding)
    steps = from_counts(_plus(integers.cast(INT32), -encoding.codes[0]), _unit(held, int(held.zero_point)))
    return (steps * float(held.scale)).apply("FakeQuantize", encoding=held)


def from_counts(codes: Tensor, whole: Encoding) -> Tensor:
    """The values of 32-bit integers that are codes of an unsigned encoding with a scale of 1."""
    counts = codes.apply("Cast", dtype=FLOAT32, unit=_unit(whole, 0))
    return _plus(counts, -int(whole.zero_point)).apply("FakeQuantize", encoding=whole)


@rules("QuantizeLinear")
def compute_codes(integers: Tensor) -> Tensor | None:
    """QuantizeLinear(x) -> Cast(FakeQuantize(x / scale + zero point), int32), unless only outputs read it."""
    real, encoding = integers.inputs[0], integers.params["encoding"]
    if all(reader.op == "CastOut" and reader.dtype == encoding.dtype for reader in integers.readers):
        return None
    held = whole_bytes(encoding)
    steps = (real * (1 / float(held.scale))).apply("FakeQuantize", encoding=_unit(held, int(held.zero_point)))
    counts = _plus(steps, int(held.zero_point)).apply("FakeQuantize", encoding=_unit(held, 0))
    return _plus(counts.apply("Cast", dtype=INT32, unit=_unit(held, 0)), encoding.codes[0])


def _unit(like: Encoding, zero_point: int) -> Encoding:
    """With a zero point of 0, codes are their own values. Only then do the HTP's Casts agree on what they mean."""
    return Encoding(np.asarray(1.0), np.asarray(zero_point), like.bits, False)


def _plus(x: Tensor, number: int) -> Tensor:
    return x + number if number else x
