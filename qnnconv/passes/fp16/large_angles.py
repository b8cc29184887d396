"""Deciding by simulation which of the remaining angles are worth the cycles of an exact range reduction."""

import contextlib

from qnnconv.graph import Graph, Tensor
from qnnconv.graph.exact_formulas import ACCURATE_IN_FP16, ExactFormulas
from qnnconv.graph.fixed_point import Sum
from qnnconv.graph.interpret import output_values, trace
from qnnconv.graph.rewrite import rewrite
from qnnconv.graph.simulation import to_fp16
from qnnconv.passes.canonicalize.whole_numbers import angles
from qnnconv.samples.arrays import Sample
from qnnconv.samples.samples import Samples
from qnnconv.samples.snr import snr_db

HARMLESS_DB = 50.0  # for one rounding of each angle; its formula rounds a few times, which leaves an error of 1%


def reduce_large_angles(graph: Graph, samples: Samples) -> None:
    if not any(y.op in ("Sin", "Cos") for y in graph.order()):
        return
    formulas, undecided = ExactFormulas(lambda: samples.ranges(graph)), set[Tensor]()

    def note(angle: Tensor, exact: Sum) -> bool:
        if exact.slack or exact.has_floats:  # formulas of integers alone have been reduced already
            undecided.add(angle)
        return False

    rewrite(graph, angles.rules(formulas, note), once=True)
    for feeds in samples.plausible(graph) if undecided else ():
        with contextlib.suppress(IndexError):  # the overflow check reports inputs that the model cannot run on
            if harmful := _harmful(graph, undecided, feeds):
                rewrite(graph, angles.rules(formulas, lambda angle, _: angle in harmful), once=True)
                undecided -= harmful
        if not undecided:
            break


def _harmful(graph: Graph, candidates: set[Tensor], feeds: Sample) -> set[Tensor]:
    """The large ones among these angles, if rounding them shows in the outputs."""
    values = trace(graph, feeds, [x for x in graph.order() if x in candidates])
    if not (large := {x for x, value in values if x in candidates and abs(value).max() > ACCURATE_IN_FP16}):
        return large
    rounded = output_values(graph, feeds, lambda x, value: to_fp16(value) if x in large else value)
    pairs = zip(output_values(graph, feeds), rounded)
    return large if any(snr_db(want, got) < HARMLESS_DB for want, got in pairs) else set()
