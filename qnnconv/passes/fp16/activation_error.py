"""Simulating the error of fused activations, and unfusing the fewest that keep a deep model accurate."""

import contextlib
import math
from collections.abc import Collection, Mapping

import numpy as np

from qnnconv.graph import Array, Graph, Tensor, Trait
from qnnconv.graph.cost import macs
from qnnconv.graph.interpret import evaluate, trace
from qnnconv.graph.ops.blocks import blockwise
from qnnconv.graph.types import FLOAT32
from qnnconv.passes.fp16.fusion import coarse_activations, decompose_gelus, input_of, unfuse
from qnnconv.passes.plan import Plan
from qnnconv.samples.samples import Samples
from qnnconv.samples.scoring import Scorer
from qnnconv.samples.snr import decibels
from qnnconv.samples.uses import uses

# Other inputs than the one tried fare worse, and fp16's own rounding is not simulated. The second margin is for
# made-up inputs, which scored 1.5 dB above photos on average over several image models.
MARGIN_DB, MADE_UP_MARGIN_DB = 3.0, 4.5
SHARES_TRIED = (0.25, 0.5)  # of the activations' values, before unfusing them all
LOW_POWER = 0.01  # a mean square only 44 dB above the error of an unfused Gelu
MAX_MACS = 200e9  # simulating a larger graph would take longer than compiling it

# The fused form's error as measured on the emulator, in units of 1e-4, in 64 even steps from -reach to reach.
_ERRORS = {
    "Gelu": (4, [
        2, 3, 4, 7, 10, 15, 23, 33, 2, -27, -34, -28, -19, -10, -4, -3, -7, -13, -19, -24, -25, -23, -15, -4, 9, 22,
        32, 24, 0, -6, -4, -1, 0, -2, -4, 4, 29, 38, 29, 17, 5, -5, -11, -13, -11, -4, 3, 10, 14, 14, 10, 3, -7, -11,
        -4, 26, 34, 23, 15, 10, 7, 4, 3, 2,
    ]),
    "Mul": (8, [  # SiLU
        30, 37, 46, 57, 71, 88, 108, 134, 165, 125, -65, -150, -154, -110, -46, 19, 71, 102, 109, 95, 66, 28, -9, -37,
        -51, -48, -31, -7, 10, -12, -11, -2, -2, -12, -13, 7, -10, -35, -52, -56, -43, -15, 21, 58, 87, 100, 92, 60, 8,
        -56, -125, -166, -166, -82, 111, 165, 134, 109, 88, 71, 57, 46, 37, 30,
    ]),
}  # fmt: skip


def refine_activations(graph: Graph, plan: Plan, samples: Samples, exact: list[Array]) -> None:
    """`exact` has the graph's outputs on the sample inputs, or is empty."""
    fused = coarse_activations(graph)
    if not fused:
        return
    chosen, powers = fused, dict[Tensor, float]()
    if sum(map(macs, graph.order())) <= MAX_MACS:
        with contextlib.suppress(IndexError):  # no inputs could be made up
            chosen, powers = _needed(graph, fused, samples, exact, plan.min_snr)
    if chosen:
        # A model in which one Gelu's result is tiny, as in wav2vec2, amplifies the error of all its Gelus.
        gelus = [y for y in chosen if y.op == "Gelu"]
        finer = gelus if any(powers.get(y, math.inf) < LOW_POWER for y in gelus) else []
        unfuse(graph, [y for y in chosen if y not in finer])
        decompose_gelus(graph, finer)
        graph.notes.append(f"{len(chosen)} of {len(fused)} activations run unfused, which is slower, to stay accurate")


def _needed(
    graph: Graph, fused: list[Tensor], samples: Samples, exact: list[Array], least_db: float
) -> tuple[list[Tensor], dict[Tensor, float]]:
    """Those to unfuse, and the mean square of each."""
    feeds, scorer, count = samples.example(graph), Scorer(graph), len(graph.outputs)
    margin = MADE_UP_MARGIN_DB if samples.are_made_up else MARGIN_DB
    # A detector finds nothing in a made-up image, so its scores are all negligible. But an error in a logit is
    # the relative error that the score would have, whatever its size.
    logits = [y.inputs[0] for y in graph.order() if samples.are_made_up and y.op == "Sigmoid" and _is_given_out(y)]
    ends = [*graph.outputs, *logits]
    exact = exact if exact and not logits else _run(graph, feeds, ends, ())[0]

    def worst_db(values: list[Array]) -> float:
        scores = zip(graph.outputs, scorer.scores([exact[:count]], [values[:count]]))
        errors = (float(np.square(want - got).mean()) for want, got in zip(exact[count:], values[count:]))
        ratios = [*(score.snr_db for y, score in scores if y.is_float), *(decibels(1, error) for error in errors)]
        return min(ratios, default=math.inf)

    values, powers = _run(graph, feeds, ends, set(fused))
    if worst_db(values) >= least_db + margin:
        return [], powers
    # The error is absolute, so it harms low-power activations most; and small ones are the cheapest to unfuse.
    ranked = sorted(fused, key=lambda y: powers.get(y, 0) * y.size)
    totals = np.cumsum([y.size for y in ranked])
    for unfused in np.unique(np.searchsorted(totals, np.multiply(SHARES_TRIED, totals[-1]), "right")).tolist():
        # A model that has proved sensitive gets a wider margin.
        if unfused and worst_db(_run(graph, feeds, ends, set(ranked[unfused:]))[0]) >= least_db + 2 * margin:
            return ranked[:unfused], powers
    return ranked, powers


def _is_given_out(x: Tensor) -> bool:
    return any(y.op == "CastOut" for y, _ in uses(x, lambda y, read: y.is_a(Trait.SELECTS)))


def _run(
    graph: Graph, feeds: Mapping[str, Array], ends: list[Tensor], coarse: Collection[Tensor]
) -> tuple[list[Array], dict[Tensor, float]]:
    """The values of `ends` when the `coarse` activations are fused, and the mean square of each of those."""
    powers: dict[Tensor, float] = {}

    def compute(y: Tensor, inputs: list[Array]) -> Array:
        if y not in coarse:
            return evaluate(y, inputs)
        at = y.inputs.index(input_of(y))
        value = blockwise(lambda *parts: evaluate(y, list(parts)) + _error(y.op, parts[at]), inputs, FLOAT32)
        powers[y] = float(np.vdot(value.ravel("K"), value.ravel("K"))) / value.size
        return value

    wanted = set(ends)
    values = {y: value for y, value in trace(graph, feeds, ends, compute=compute) if y in wanted}
    return [values[y] for y in ends], powers


def _error(op: str, x: Array) -> Array:
    reach, steps = _ERRORS[op]
    table = np.array([0, *steps, 0], np.float32) * 1e-4
    with np.errstate(invalid="ignore"):
        return table.take((x * (32 / reach) + 33).clip(0, 65).astype(np.int8), mode="clip")
