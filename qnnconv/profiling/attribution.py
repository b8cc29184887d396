"""A layer's cycles are those of an excerpt that ends with it, less those of the same excerpt without it.

An excerpt alone would mostly measure the reading of its inputs and the writing of its results, which the whole graph
keeps on the chip. The reading cancels in the difference. Results are reduced to their maxima rather than written, and
what that takes is measured and taken off.
"""

from collections.abc import Collection, Hashable, Sequence

from qnnconv.checking.excerpts import Excerpt, kind_of
from qnnconv.errors import Origin
from qnnconv.graph import Graph, Kind, Tensor
from qnnconv.graph.cost import floor_cycles, floor_of
from qnnconv.graph.types import FLOAT16
from qnnconv.profiling.layers import Layer, chief_of, layers_of
from qnnconv.profiling.table import LayerCost, Profile
from qnnconv.sdk.chips import find_soc
from qnnconv.sdk.compiler import Estimate
from qnnconv.sdk.estimator import Estimator
from qnnconv.sdk.level import level_for
from qnnconv.sdk.toolchain import Toolchain

DOUBTED_SHARE = 0.03  # of the whole; a costlier excerpt is also tried with its results written, as reducing may be slow
MIN_REDUCED = 2**12  # values; fewer are as quickly written


def profile_graph(final: Graph, whole: Estimate, level: int | None, toolchain: Toolchain) -> Profile:
    """`whole` is the estimate for all of the graph, when it is compiled at this level."""
    soc, layers, rows = find_soc(whole.soc), layers_of(final), []
    homes = {y: layer for layer in layers for y in layer}
    with toolchain.step("Profiling"), Estimator(soc, level_for(final, level), toolchain) as estimator:
        meter = _Meter(final, estimator, round(DOUBTED_SHARE * whole.cycles))
        for layer in layers:
            context, chief = _context(layer, homes), chief_of(layer)
            before, after = meter.cycles(context), meter.cycles([*context, *layer])
            cycles = None if before is None or after is None else max(after - before, 0)
            origins = list(dict.fromkeys(y.origin for y in (chief, *layer) if y.origin)) or [Origin("", chief.op)]
            names, floor = [origin.node for origin in origins], floor_of(layer) // soc.most_speedup
            rows.append(LayerCost(names, origins[0].op, chief.op, list(chief.shape), cycles, floor))
    attributed, floor = sum(row.cycles or 0 for row in rows), floor_cycles(final) // soc.most_speedup
    return Profile(whole.soc, whole.cycles, floor, whole.uncosted_ops, attributed, rows)


def _context(layer: Layer, homes: dict[Tensor, Layer]) -> list[Tensor]:
    """The layers that it reads, and the layers that those read if they do nothing but move values."""
    found: dict[Layer, None] = {}
    readers = [layer]
    for reader in readers:
        for home in (homes[x] for y in reader for x in y.inputs if x.inputs):
            if home is not layer and home not in found:
                found[home] = None
                readers += [home] if all(y.is_a(Kind.MOVEMENT) for y in home) else []
    return [y for home in found for y in home]


class _Meter:
    """Equal excerpts, as a model's repeated blocks give, are compiled once."""

    def __init__(self, whole: Graph, estimator: Estimator, doubted: int) -> None:
        self._whole, self._estimator, self._doubted = whole, estimator, doubted
        self._places = {y: at for at, y in enumerate(whole.order())}
        self._known: dict[Hashable, int | None] = {}

    def cycles(self, ops: Collection[Tensor]) -> int | None:
        if not ops:
            return 0
        order = sorted(ops, key=self._places.__getitem__)
        excerpt = Excerpt(self._whole, set(ops), order)
        inner = [clone for y, clone in excerpt.clones.items() if y.name is None and clone in excerpt.graph.outputs]
        reduced = [y for y in inner if (y.dtype == FLOAT16 or y.encoding) and y.size >= MIN_REDUCED]
        for y in reduced:
            excerpt.graph.outputs[excerpt.graph.outputs.index(y)] = _reduced(y, "ReduceMax", y.name)
            y.name = None
        cycles = self._estimate(excerpt.graph)
        if cycles is not None and (cycles := cycles - sum(map(self._reducing, reduced))) < self._doubted:
            return cycles
        written = self._estimate(Excerpt(self._whole, set(ops), order).graph)
        return min((each for each in (cycles, written) if each is not None), default=None)

    def _reducing(self, y: Tensor) -> int:
        def with_(reductions: Sequence[str]) -> int:
            graph = Graph()
            x = graph.add_input("x", y.shape, y.dtype)
            x.encoding = y.encoding
            graph.outputs += [_reduced(x, op, op) for op in reductions]
            return self._estimate(graph) or 0

        return max(with_(["ReduceMin", "ReduceMax"]) - with_(["ReduceMin"]), 0)

    def _estimate(self, graph: Graph) -> int | None:
        places = {y: at for at, y in enumerate(graph.order())}
        key = tuple((kind_of(y), y.name is None, *map(places.get, y.inputs)) for y in places)
        if key not in self._known:
            self._known[key] = self._estimator.cycles(graph)
        return self._known[key]


def _reduced(y: Tensor, op: str, name: str | None) -> Tensor:
    """Along all long axes but the last, where there are any."""
    axes = tuple(axis for axis, size in enumerate(y.shape) if size > 1)
    result = y.apply(op, axes=axes[:-1] or axes)
    result.name, result.encoding = name, y.encoding
    return result
