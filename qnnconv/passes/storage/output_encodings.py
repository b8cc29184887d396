"""What each tensor will be quantized to."""

from qnnconv.graph import Tensor
from qnnconv.graph.encoding import Encoding
from qnnconv.passes.quantize.integer_forms import selects


def wanted_encodings(order: list[Tensor]) -> dict[Tensor, Encoding]:
    """For each tensor whose values all end in FakeQuantize ops, an encoding that serves those."""
    wanted: dict[Tensor, Encoding] = {}

    def asked_by(reader: Tensor) -> Encoding | None:
        if reader.op == "FakeQuantize":
            return reader.params["encoding"].with_sign(False)
        return wanted.get(reader) if selects(reader) else None

    for tensor in reversed(order):
        asked = set(map(asked_by, tensor.readers))
        if tensor.is_float and asked and None not in asked:
            found = [each for each in asked if each]
            lows, highs = zip(*(each.limits for each in found))
            wanted[tensor] = found[0] if len(found) == 1 else Encoding.covering(min(lows), max(highs), 16)
    return wanted
