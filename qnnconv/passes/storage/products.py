"""Errata of quantized products that show only once the encodings of their operands are chosen."""

from collections.abc import Callable

from qnnconv.graph import Tensor, Trait
from qnnconv.graph.convolutions import is_depthwise
from qnnconv.graph.encoding import Encoding
from qnnconv.graph.errata import avoids
from qnnconv.passes.canonicalize.qdq_integers import known_encoding
from qnnconv.passes.quantize.integer_forms import Form
from qnnconv.passes.quantize.weight_forms import with_bias
from qnnconv.sdk.chips import Soc

MAX_COARSENING = 32  # a 16-bit grid this much coarser still has fp16's 11 bits, so its rounding can be left out


def mixes_widths_on_v85(order: list[Tensor], soc: Soc) -> bool:
    """Whether a product of two 16-bit operands could spoil another. The SDK chooses the order in which they run."""
    weights = (y.inputs[1].encoding or known_encoding(y.inputs[1]) for y in order if y.is_a(Trait.PRODUCT))
    return soc.arch == 85 and any(each is None or each.bits <= 8 for each in weights)


def is_wide_product(y: Tensor, form: Form) -> bool:
    return y.is_a(Trait.PRODUCT) and all(each and each.bits > 8 for each in form.inputs[:2])


def keep_bias_scale(conv: Tensor, as_codes: Callable[[Tensor, Encoding], Tensor]) -> None:
    """Mend a convolution whose inputs have become codes, if a Convert before it would spoil its bias."""
    x, w, bias = conv.inputs
    source = _before_converts(x)
    old, new, weights = source.encoding, x.encoding, w.encoding
    if not (old and new and weights) or min(old.bits, new.bits) <= 8 or old.scale == new.scale or weights.per_tensor:
        return
    if (is_depthwise(conv) and 1 < x.shape[-1] == conv.shape[-1]) or not avoids(conv.graph, "keep_bias_scale"):
        return
    for_weights, for_bias = with_bias(weights, bias, old)
    if _changes_little(old, new) and for_weights == weights:
        conv.graph.rewire(conv, [_like(source.reshape(x.shape), source), w, as_codes(bias, for_bias)])
    else:
        conv.graph.rewire(conv, [_behind_barrier(x), w, bias])


def _before_converts(x: Tensor) -> Tensor:
    """What the SDK takes a convolution's input from. It merges Converts, and drops Reshapes that only add axes."""
    while x.op == "Convert" or (x.op == "Reshape" and x.shape[-x.inputs[0].rank :] == x.inputs[0].shape):
        x = x.inputs[0]
    return x


def _changes_little(old: Encoding, new: Encoding) -> bool:
    """Whether converting clips nothing, and rounds less than fp16 would."""
    (low, high), (least, most), step = old.limits, new.limits, float(new.scale)
    return not old.signed and least - step <= low and high <= most + step and step <= MAX_COARSENING * float(old.scale)


def _behind_barrier(x: Tensor) -> Tensor:
    """The Convert and the barrier go before any flattening, since a flat tensor leaves the HTP's tiles mostly empty."""
    if x.op == "Convert" and (view := x.inputs[0]).is_a(Trait.VIEW):
        early = _like(x.with_inputs(view.inputs[0]), x)
        return _like(view.with_inputs(_behind_barrier(early)), x)
    return _like(x.apply("Max", x), x)


def _like(new: Tensor, old: Tensor) -> Tensor:
    new.encoding = old.encoding
    return new
