"""Turning the ops that a model runs on integer codes into ops on the real values that they stand for."""

import numpy as np

from qnnconv.graph import Tensor
from qnnconv.graph.encoding import Encoding
from qnnconv.graph.ops import OPS, Kind
from qnnconv.graph.rewrite import Rules

rules = Rules()

_PICKING = ("PoolMax2d", "ReduceMax", "ReduceMin", "Max", "Min")
_KEEPING = (
    "Reshape", "Transpose", "Slice", "Tile", "Gather", "PoolMax2d", "Upsample", "SpaceToDepth", "DepthToSpace",
    "PixelShuffle",
)  # fmt: skip


@rules("DequantizeLinear")
def cancel_codes(real: Tensor) -> Tensor | None:
    codes, encoding = real.inputs[0], real.params["encoding"]
    if codes.op == "QuantizeLinear" and codes.params["encoding"] == encoding:
        return codes.inputs[0].apply("FakeQuantize", encoding=encoding)
    if (data := _data_inputs(codes)) is None:
        return None
    inputs = [real.with_inputs(x) if at in data else x for at, x in enumerate(codes.inputs)]
    return _over_reals(codes, inputs, encoding)


@rules(Kind.MOVEMENT, *_PICKING)
def take_codes_last(moved: Tensor) -> Tensor | None:
    data = _data_inputs(moved) or ()
    sources = [moved.inputs[at] for at in data]
    if not sources or any(x.op != "QuantizeLinear" or x.params != sources[0].params for x in sources):
        return None
    inputs = [x.inputs[0] if at in data else x for at, x in enumerate(moved.inputs)]
    return sources[0].with_inputs(_over_reals(moved, inputs, sources[0].params["encoding"]))


@rules("FakeQuantize")
def drop_repeated_snap(snap: Tensor) -> Tensor | None:
    """Quantizers put the same pair of nodes around every op that only moves values."""
    return snap.inputs[0] if held_encoding(snap.inputs[0]) == snap.params["encoding"] else None


def held_encoding(x: Tensor) -> Encoding | None:
    """The one encoding that all of a tensor's values are known to lie on."""
    while x.op in _KEEPING:
        x = x.inputs[0]
    encoding = x.params["encoding"] if x.op in ("FakeQuantize", "DequantizeLinear") else x.encoding
    return encoding if encoding and encoding.per_tensor else None


def _data_inputs(tensor: Tensor) -> range | None:
    """Which inputs an op picks its results from, if that is all it does."""
    if tensor.op in ("Concat", "Max", "Min"):
        return range(len(tensor.inputs))
    picks = tensor.op in _PICKING or (tensor.inputs and OPS[tensor.op].kind is Kind.MOVEMENT)
    return (
        range(1) if picks and not tensor.op.startswith("Scatter") and tensor.dtype == tensor.inputs[0].dtype else None
    )


def _over_reals(tensor: Tensor, inputs: list[Tensor], encoding: Encoding) -> Tensor:
    if "pad_constant_value" not in tensor.params:
        return tensor.with_inputs(*inputs)
    code = np.clip(np.asarray(tensor.params["pad_constant_value"]), *encoding.codes)
    return tensor.with_inputs(*inputs, pad_constant_value=float(encoding.dequantize(code)))
