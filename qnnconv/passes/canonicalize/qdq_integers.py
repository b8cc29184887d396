"""Forming QDQ pairs: ops that a model runs on integer codes become ops on the real values that those stand for."""

import numpy as np

from qnnconv.graph import Kind, Tensor, Trait
from qnnconv.graph.encoding import Encoding
from qnnconv.graph.rewrite import Rules

rules = Rules()

_PICKING = (Kind.MOVEMENT, "PoolMax2d", "ReduceMax", "ReduceMin", "Max", "Min")  # the same on codes as on real values
_KEEPING = (Trait.RESHUFFLE, "Gather", "PoolMax2d", "Upsample", "SpaceToDepth", "DepthToSpace", "PixelShuffle")


@rules("DequantizeLinear")
def cancel_codes(real: Tensor) -> Tensor | None:
    """DequantizeLinear(QuantizeLinear(x)) -> FakeQuantize(x). It first moves up past ops that only pick values."""
    codes, encoding = real.inputs[0], real.params["encoding"]
    if codes.op == "QuantizeLinear" and codes.params["encoding"] == encoding:
        return codes.inputs[0].apply("FakeQuantize", encoding=encoding)
    if (data := _data_inputs(codes)) is None:
        return None
    inputs = [real.with_inputs(x) if at in data else x for at, x in enumerate(codes.inputs)]
    return _over_reals(codes, inputs, encoding)


@rules(*_PICKING)
def take_codes_last(moved: Tensor) -> Tensor | None:
    """f(QuantizeLinear(x)) -> QuantizeLinear(f(x)), for an op f that only picks values."""
    data = _data_inputs(moved) or ()
    sources = [moved.inputs[at] for at in data]
    if not sources or any(x.op != "QuantizeLinear" or x.params != sources[0].params for x in sources):
        return None
    inputs = [x.inputs[0] if at in data else x for at, x in enumerate(moved.inputs)]
    return sources[0].with_inputs(_over_reals(moved, inputs, sources[0].params["encoding"]))


@rules("FakeQuantize")
def drop_repeated_qdq(qdq: Tensor) -> Tensor | None:
    """FakeQuantize(move(FakeQuantize(x))) -> move(FakeQuantize(x)), if the two encodings are the same."""
    return qdq.inputs[0] if known_encoding(qdq.inputs[0]) == qdq.params["encoding"] else None


def known_encoding(x: Tensor) -> Encoding | None:
    """The one encoding that all of a tensor's values are known to lie on."""
    x = x.before(*_KEEPING)
    encoding = x.params["encoding"] if x.op in ("FakeQuantize", "DequantizeLinear") else x.encoding
    return encoding if encoding and encoding.per_tensor else None


def _data_inputs(tensor: Tensor) -> range | None:
    """Which inputs an op picks its results from, if that is all it does."""
    if tensor.op in ("Concat", "Max", "Min"):
        return range(len(tensor.inputs))
    return range(1) if tensor.is_a(*_PICKING) else None


def _over_reals(tensor: Tensor, inputs: list[Tensor], encoding: Encoding) -> Tensor:
    if "pad_constant_value" not in tensor.params:
        return tensor.with_inputs(*inputs)
    code = np.clip(np.asarray(tensor.params["pad_constant_value"]), *encoding.codes)
    return tensor.with_inputs(*inputs, pad_constant_value=float(encoding.dequantize(code)))
