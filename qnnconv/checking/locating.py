"""Finding the op at which a fault begins."""

from typing import NamedTuple

import numpy as np

from qnnconv.checking.checker import Verdict
from qnnconv.checking.emulation import Trial
from qnnconv.checking.excerpts import Excerpt, ops_of, with_context
from qnnconv.graph import Array, Graph, Tensor, Trait
from qnnconv.graph.graph import latest
from qnnconv.graph.simulation import Arithmetic, simulate
from qnnconv.options import DEFAULT_MIN_SNR
from qnnconv.samples.arrays import Sample
from qnnconv.samples.snr import output_snr_db
from qnnconv.sdk.toolchain import Toolchain

_WINDOW_DEPTHS = (4, 10, 30)  # ops before a fault that are tried, in turn, as enough to show it
_SKETCH = 4096  # values that are kept of each tensor


class Site(NamedTuple):
    op: Tensor  # with it the SDK's result goes wrong, though the fault may lie in how it is fused with earlier ones
    window: list[Tensor]  # the fewest ops that were found to show it on their own, nearest first
    beginning: list[Tensor]  # the graph's ops up to there
    snr_db: float


def locating_bar(failure: Verdict) -> float:
    """A fault that leaves the outputs just below the bar is fainter still where it begins."""
    return DEFAULT_MIN_SNR if min(failure.snr_db, default=0) < DEFAULT_MIN_SNR / 2 else DEFAULT_MIN_SNR + 10


def find_miscompiled(failure: Verdict, toolchain: Toolchain, runs: bool = True) -> Site | None:
    """Bisects over the beginnings of the graph, since giving out inner tensors would hide the fault."""
    trial, bar_db, ops = failure.trial, locating_bar(failure), ops_of(failure.trial.graph)

    def fault_db(chosen: list[Tensor]) -> float | None:
        return trial.excerpt(Excerpt(trial.graph, set(chosen))).fault_db(toolchain, bar_db, runs)

    right, wrong, found = 0, len(ops), None
    while wrong - right > 1:
        middle = (right + wrong) // 2
        if (db := fault_db(ops[:middle])) is None:
            right = middle
        else:
            wrong, found = middle, db
    if found is None and (found := fault_db(ops)) is None:
        return None
    op = ops[wrong - 1]
    for depth in _WINDOW_DEPTHS:
        window = list(with_context([op], depth))
        if len(window) < wrong and (db := fault_db(window)) is not None:
            return Site(_blamed(op), window, ops[:wrong], db)
    return Site(
        _blamed(op), list(with_context([op], len(ops)) | dict.fromkeys(reversed(ops[:wrong]))), ops[:wrong], found
    )


def find_inaccurate(trial: Trial, output: int, bar_db: float) -> tuple[Tensor, float]:
    """Follows an output's error back to the op whose inputs are still accurate. Also gives that op's largest value."""
    exact, chip = (_sketches(trial.graph, trial.feeds, each) for each in (Arithmetic.EXACT, Arithmetic.CHIP))
    ratios = {y: output_snr_db(exact[y], chip[y]) for y in exact}
    y = _blamed(trial.graph.outputs[output])
    bar_db += 6  # an error that grows slowly is blamed on where it came near to its end
    while worse := [x for x in y.inputs if x.inputs and ratios[x] < bar_db]:
        y = min(worse, key=ratios.__getitem__)
    return y, float(np.nanmax(np.abs(exact[y].astype(np.float64))))


def find_unsound(translated: Graph, trial: Trial, bar_db: float) -> tuple[Tensor, float] | None:
    """The first of the model's tensors that the final graph has other values for, and its largest value."""
    want = _sketches(translated, trial.sample, Arithmetic.EXACT)
    have = _sketches(trial.graph, trial.feeds, Arithmetic.EXACT)
    for name, x in translated.named.items():
        final = latest(trial.graph.named.get(name, x))
        if x in want and final in have and final.shape == x.shape and output_snr_db(want[x], have[final]) < bar_db:
            return x, float(np.nanmax(np.abs(want[x].astype(np.float64))))
    return None


def _blamed(y: Tensor) -> Tensor:
    """Casts and changes of shape can bring a fault out, but the op before them is what users can act on."""
    computing = y.before(Trait.CAST, Trait.VIEW, "Dequantize")
    return computing if computing.inputs else y


def _sketches(graph: Graph, feeds: Sample, arithmetic: Arithmetic) -> dict[Tensor, Array]:
    found: dict[Tensor, Array] = {}

    def keep(y: Tensor, value: Array) -> None:
        step = (value.size // _SKETCH) | 1  # odd, so that it does not keep to a few channels
        found[y] = value.flat[::step]

    simulate(graph, feeds, arithmetic, see=keep)
    return found
