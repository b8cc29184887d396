"""The last guard on a final graph: no constant that matters may become infinite or zero in fp16."""

import contextlib

from qnnconv.errors import UnsupportedModel
from qnnconv.graph import Array, Graph, Tensor, Trait
from qnnconv.graph.interpret import output_values
from qnnconv.graph.rewrite import obstacle_at
from qnnconv.graph.simulation import to_fp16
from qnnconv.graph.types import FLOAT16, FP16_MAX
from qnnconv.options import DEFAULT_MIN_SNR
from qnnconv.passes.fp16.overflow import CPU_CURE, peak
from qnnconv.passes.legalize.io_format import to_binary
from qnnconv.passes.plan import Plan
from qnnconv.samples.arrays import Port
from qnnconv.samples.samples import Samples
from qnnconv.samples.snr import output_snr_db

VANISHING = 2.0**-20  # fp16 keeps at most 4 bits of a smaller number


def refuse_lost_constants(final: Graph, plan: Plan, samples: Samples) -> None:
    """Only factors are suspects, since a huge term or bound is a mask and a tiny one an epsilon. A run then tells
    whether their loss shows in the outputs, which that of a dead layer's weights does not."""
    sizes = {x: peak(x.value) for x in final.order() if _is_factor(x)}
    lost = {x: size for x, size in sizes.items() if size > FP16_MAX or 0 < size < VANISHING}
    if not lost or any(x.encoding for x in final.inputs):
        return
    feeds = to_binary(samples.example(final), list(map(Port.of, final.inputs)), plan)
    with contextlib.suppress(IndexError):  # no inputs could be made up
        exact = output_values(final, feeds)

        def shows(suspects: list[Tensor]) -> bool:
            def watch(x: Tensor, value: Array) -> Array:
                return to_fp16(value.clip(-FP16_MAX, FP16_MAX)) if x in suspects else value

            return min(map(output_snr_db, exact, output_values(final, feeds, watch))) < min(
                plan.min_snr, DEFAULT_MIN_SNR
            )

        if shows(list(lost)):
            x = next((x for x in lost if shows([x])), next(iter(lost)))
            fate = "overflows fp16 (at most 65504)" if lost[x] > FP16_MAX else "is too small for fp16"
            reason = f"its constant reaches {lost[x]:.3g}, which {fate}"
            raise UnsupportedModel([obstacle_at(next(iter(x.readers)), reason, f"Change the model, or {CPU_CURE}")])


def _is_factor(x: Tensor) -> bool:
    is_plain = x.is_constant and x.dtype == FLOAT16 and x.encoding is None
    return is_plain and any(
        y.is_a(Trait.PRODUCT, Trait.NORM, "Mul", "Div", "Prelu") and x in y.inputs[:2] for y in x.readers
    )
