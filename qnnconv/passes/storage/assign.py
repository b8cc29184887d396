"""The walk that decides which tensors are integer, and puts conversions between them and the rest."""

import numpy as np

from qnnconv.graph import Graph, Tensor, Trait
from qnnconv.graph.encoding import Encoding, requantize
from qnnconv.graph.errata import avoids
from qnnconv.graph.overrides import stays_float
from qnnconv.graph.rewrite import rewrite
from qnnconv.graph.types import FLOAT16, FLOAT32
from qnnconv.passes.quantize.integer_forms import integer_form, widened
from qnnconv.passes.quantize.weight_forms import encoding_beside_floats
from qnnconv.passes.storage import codes, products, speed
from qnnconv.passes.storage.float_free import avoid_floats
from qnnconv.passes.storage.output_encodings import wanted_encodings
from qnnconv.sdk.chips import Soc


def assign_codes(graph: Graph, soc: Soc) -> None:
    """Afterwards a tensor has an encoding only if it is integer on the chip, and its type is that of its codes."""
    if not any(tensor.encoding or "encoding" in tensor.params for tensor in graph.order()):
        return
    rewrite(graph, speed.rules)
    if not soc.fp16:
        avoid_floats(graph)
    rewrite(graph, codes.rules)
    order = graph.order()
    walk = _Walk(graph, soc, wanted_encodings(order))
    for tensor in order:
        if tensor.inputs and not tensor.detached:
            with graph.at(tensor.origin):
                walk.visit(tensor)
    graph.prune()
    encoded = set(walk.constants.values())
    for tensor in graph.order([*graph.inputs, *graph.outputs]):
        tensor.params = {key: value for key, value in tensor.params.items() if key != "encoding"}
        if tensor.is_constant and tensor not in encoded:
            tensor.encoding = None
        if tensor.encoding:
            tensor.dtype = tensor.encoding.dtype


class _Walk:
    def __init__(self, graph: Graph, soc: Soc, wanted: dict[Tensor, Encoding]) -> None:
        self.graph, self.soc, self.wanted = graph, soc, wanted
        self.constants: dict[tuple[Tensor, Encoding, bool], Tensor] = {}  # those that are sent as codes
        self.mixes_widths = products.mixes_widths_on_v85(graph.order(), soc)

    def visit(self, tensor: Tensor) -> None:
        source, encoding = tensor.inputs[0], tensor.params.get("encoding")
        match tensor.op:
            case "FakeQuantize" if encoding:
                same = source.encoding and source.encoding.with_sign(False) == encoding.with_sign(False)
                self.graph.replace(tensor, source if same else self.as_codes(source, encoding.with_sign(False)))
            case "DequantizeLinear":  # `codes.rules` leave only those that read a graph input
                source.inputs[0].encoding, source.inputs[0].dtype = encoding, FLOAT32
                self.graph.replace(tensor, source.inputs[0])
            case "QuantizeLinear" if encoding:  # they leave only those that nothing but outputs read
                for output in list(tensor.readers):
                    output.encoding = encoding
                    self.graph.rewire(output, [self.as_codes(source, encoding)])
            case "CastOut" if tensor.is_float and source.encoding and not source.is_constant:
                tensor.op = "Dequantize"
                self.graph.rewire(tensor, [self._kept_rounded(source)])
            case "CastIn" | "CastOut":
                pass
            case "Cast" if "unit" in tensor.params:  # between int32 and codes that are their own values
                unit = tensor.params.pop("unit")
                if tensor.is_float:
                    tensor.encoding = unit
                else:
                    self.graph.rewire(tensor, [self.as_codes(source, unit)])
            case _:
                self._visit_op(tensor)

    def _visit_op(self, tensor: Tensor) -> None:
        form = None if stays_float(tensor) else integer_form(tensor, self.wanted.get(tensor), self.soc)
        spoils_others = form and self.mixes_widths and products.is_wide_product(tensor, form)
        if form is None or (spoils_others and avoids(self.graph, "multiply_wide_codes_in_floats")):
            inputs = [self.as_floats(x) for x in tensor.inputs]
            if tensor.op == "Conv2d" and (kept := encoding_beside_floats(tensor)):
                inputs[1] = self.as_codes(inputs[1], kept, beside_floats=True)
            self.graph.rewire(tensor, inputs)
            return
        self.graph.rewire(
            tensor, [self.as_codes(x, each) if each else x for x, each in zip(tensor.inputs, form.inputs)]
        )
        tensor.encoding = form.result
        if tensor.is_a("Conv2d", "Conv3d", "TransposeConv2d"):
            products.keep_bias_scale(tensor, self.as_codes)
        if tensor.op in ("Relu", "Clip") and avoids(self.graph, "clamp_by_maximum"):
            self.graph.replace(tensor, self._clamped(tensor))

    def _clamped(self, clip: Tensor) -> Tensor:
        """A Relu or Clip as Max and Min, leaving out each bound that its encoding enforces anyway."""
        x, encoding = clip.inputs[0], clip.encoding
        assert encoding is not None
        (low, high), slack = encoding.limits, float(encoding.scale) / 2
        floor, ceiling = clip.params.get("min_value", 0.0), clip.params.get("max_value", high)
        for op, bound, binds in (("Max", floor, floor > low + slack), ("Min", ceiling, ceiling < high - slack)):
            if binds:
                x = self._bounded(x, op, bound)
        return x

    def _bounded(self, x: Tensor, op: str, bound: float) -> Tensor:
        assert x.encoding is not None
        result = x.apply(op, self.as_codes(self.graph.constant(bound, FLOAT32).reshape((1,) * x.rank), x.encoding))
        result.encoding = x.encoding
        return result

    def _kept_rounded(self, x: Tensor) -> Tensor:
        """`x`, behind a barrier if it comes from a conversion that the SDK would merge with the next one."""
        source = x
        while source.is_a(Trait.VIEW):
            source = source.inputs[0]
        if x.encoding is None or source.op not in ("Quantize", "Convert"):
            return x
        before = source.inputs[0].encoding
        only_signs = before is not None and before.with_sign(False) == x.encoding.with_sign(False)
        return (
            x
            if only_signs or not avoids(self.graph, "keep_rounding")
            else self._bounded(x, "Max", x.encoding.limits[0])
        )

    def as_codes(self, x: Tensor, encoding: Encoding, beside_floats: bool = False) -> Tensor:
        if x.is_constant:
            if (key := (x, encoding, beside_floats)) not in self.constants:
                self.constants[key] = requantize(x, encoding)
            return self.constants[key]
        if x.encoding == encoding:
            return x
        if x.op == "CastIn" and x.inputs[0].dtype in (FLOAT16, FLOAT32):
            x = x.inputs[0]  # with no rounding to fp16 on the way
        if x.encoding is None and encoding.signed:
            x = self.as_codes(x, encoding.with_sign(False))
        between = x.encoding and _step_between(x.encoding, encoding)
        if between and avoids(self.graph, "convert_in_two_steps"):
            x = self._kept_rounded(self.as_codes(x, between))
        # If the codes are only widened for an op, the result is more accurate when their rounding is lost.
        only_widens = x.encoding and encoding.bits >= x.encoding.bits and encoding == widened(x.encoding, encoding.bits)
        if x.encoding and encoding.scale < x.encoding.scale and not only_widens:
            x = self._kept_rounded(x)
        result = x.apply("Convert" if x.encoding else "Quantize", encoding=encoding, dtype=FLOAT32)
        result.encoding = encoding
        return result

    def as_floats(self, x: Tensor) -> Tensor:
        if x.encoding is None or x.is_constant:
            return x
        return self._kept_rounded(x).apply("Dequantize", dtype=FLOAT32)


def _step_between(source: Encoding, target: Encoding) -> Encoding | None:
    """An encoding to go through, if one Convert would have to multiply 16-bit codes by more than it can."""
    if source.bits <= 8 or source.scale <= target.scale * (8192 if target.bits > 8 else 1):
        return None
    if target.bits <= 8:
        return widened(target, 16)
    return Encoding(source.scale / 256, np.asarray(2**15), 16, False)
