"""Parts of a final graph that compile and run on their own."""

import copy
from collections.abc import Collection, Hashable, Iterable

from qnnconv.graph import Graph, Tensor
from qnnconv.graph.cost import macs
from qnnconv.graph.decisions import is_decision
from qnnconv.graph.names import NamePool
from qnnconv.passes.optimize.tiles import TILE_DEPTH, depth_tiles

# The x86 emulator's speed, on one core of a server of 2024.
_MACS_PER_SECOND = 1.5e9
_VALUES_PER_SECOND = 1e8
_CONTEXT = 4  # how many ops before an op the SDK has been seen to take into account when it compiles it


class Excerpt:
    """Gives what the rest of the graph reads of these ops, and their decisions.

    Any other tensor stays inside, since the SDK would stop fusing round it, and so hide its own faults.
    """

    def __init__(self, whole: Graph, ops: Collection[Tensor], order: Iterable[Tensor] = ()) -> None:
        """`order` has the ops each after its inputs, and saves a walk over the whole graph."""
        self.graph = Graph(whole.name)
        self.graph.stages_done, self.graph.disabled_rules = whole.stages_done, whole.disabled_rules
        self.clones: dict[Tensor, Tensor] = {}
        self.sources: list[Tensor] = []  # for each input, the tensor of the whole graph that it stands for
        self._names = NamePool(str(x.name) for x in (*whole.inputs, *whole.outputs))
        for y in (y for y in order or whole.order() if y in ops):
            inputs = [self._input(x) for x in y.inputs]
            self.graph.rewire(clone := self._clone(y), inputs)
            if y.name is not None or is_decision(y) or any(reader not in ops for reader in y.readers):
                clone.name = y.name or self._names.get_unique_name("result")
                self.graph.outputs.append(clone)

    def _input(self, x: Tensor) -> Tensor:
        if x not in self.clones:
            clone = self._clone(x)
            if not x.is_constant:
                clone.op, clone.params, clone.name = "Input", {}, x.name or self._names.get_unique_name("operand")
                self.graph.inputs.append(clone)
                self.sources.append(x)
        return self.clones[x]

    def _clone(self, x: Tensor) -> Tensor:
        clone = self.clones[x] = copy.copy(x)
        clone.graph, clone.inputs, clone.readers = self.graph, (), {}
        return clone


def ops_of(graph: Graph) -> list[Tensor]:
    return [y for y in graph.order() if y.inputs]


def with_context(ops: Iterable[Tensor], depth: int = _CONTEXT) -> dict[Tensor, None]:
    """The ops, and those up to `depth` before them, nearest first."""
    found = layer = dict.fromkeys(ops)
    for _ in range(depth):
        layer = {x: None for y in layer for x in y.inputs if x.inputs and x not in found}
        found = found | layer
    return found


def emulator_seconds(ops: Iterable[Tensor]) -> float:
    return sum(macs(y) / _MACS_PER_SECOND + y.size / _VALUES_PER_SECOND for y in ops)


def runs_quickly(final: Graph) -> bool:
    """Whether the emulator needs at most about a second. It works on whole tiles, however few the channels are."""
    ops = list(ops_of(final))
    tiled = sum(y.size // y.shape[-1] * depth_tiles(y.shape[-1]) * TILE_DEPTH for y in ops if y.rank and y.size)
    return emulator_seconds(ops) + tiled / _VALUES_PER_SECOND <= 1


def distinct_blocks(graph: Graph, known: set[Hashable]) -> dict[Tensor, None]:
    """Each op that is the first of its kind and surroundings, with those surroundings. Adds the kinds to `known`."""
    ops = ops_of(graph)
    kinds: dict[Tensor, Hashable] = {y: kind_of(y) for y in ops}
    for _ in range(_CONTEXT):
        kinds = {y: hash((kinds[y], *(kinds.get(x) for x in y.inputs))) for y in ops}
    firsts = {kinds[y]: y for y in reversed(ops) if kinds[y] not in known}
    known.update(firsts)
    return with_context(firsts.values())


def kind_of(y: Tensor) -> Hashable:
    """What the SDK chooses its kernels by. Scales, weights and where a Slice starts do not count."""
    geometry = sorted((key, value) for key, value in y.params.items() if key != "ranges" and type(value) is not float)
    return y.op, y.shape, y.dtype, min(len(y.readers), 2), *geometry, *((x.shape, x.dtype) for x in y.inputs)
