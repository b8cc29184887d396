"""Grouping the HTP's nodes into as few parts as the CPU's nodes allow."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from qnnconv.errors import Obstacle
from qnnconv.frontend.topology import all_nodes, origin_of
from qnnconv.frontend.wrapper import is_port_type
from qnnconv.outputs.partition.support import SupportAnalysis

# Beside CPU nodes, a part made of these alone would cost a round trip and save nothing.
_NO_WORK = {"Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Cast", "Dropout", "DequantizeLinear"}


class Part(NamedTuple):
    nodes: tuple[int, ...]
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]


class Grouping(NamedTuple):
    parts: list[Part]
    cpu_nodes: list[int]


def group_nodes(support: SupportAnalysis, on_cpu: Iterable[int]) -> Grouping:
    """`on_cpu` are the nodes that must be there. Others follow them where a tensor cannot cross between the two."""
    live, cpu = _live_nodes(support), set(on_cpu)
    while True:
        _follow_wide_integers(support, live, cpu)
        parts = _parts(support, live, cpu)
        stuck = set[int]()
        for part in parts:
            stuck |= {support.producer[name] for name in part.outputs if not _can_cross(support, name)}
            stuck |= _readers(support, part, (name for name in part.inputs if not _can_cross(support, name)))
        if not cpu.isdisjoint(live):
            idle = [part for part in parts if all(support.nodes[at].op_type in _NO_WORK for at in part.nodes)]
            stuck.update(at for part in idle for at in part.nodes)
        if not stuck:
            return Grouping(parts, [at for at in live if at in cpu])
        cpu |= stuck


def blamed_nodes(support: SupportAnalysis, part: Part, obstacles: Iterable[Obstacle]) -> set[int]:
    """The part's nodes that these obstacles are about."""
    origins = {(obstacle.node, obstacle.op) for obstacle in obstacles}
    inputs, outputs = ([name for name, op in origins if op == side] for side in ("input", "output"))
    named = {at for at in part.nodes if not origins.isdisjoint(map(origin_of, all_nodes([support.nodes[at]])))}
    writers = {support.producer[name] for name in outputs if name in part.outputs}
    folded_nodes = (support.nodes[at] for at in support.folded)
    folded = [name for node in folded_nodes if origin_of(node) in origins for name in node.output]
    return named | writers | _readers(support, part, inputs + folded)


def _readers(support: SupportAnalysis, part: Part, names: Iterable[str]) -> set[int]:
    wanted = set(names)
    return {at for at in part.nodes if not wanted.isdisjoint(support.reads[at])}


def _live_nodes(support: SupportAnalysis) -> list[int]:
    """The nodes that remain to be run once constants are folded."""
    wanted, live = set(support.outputs), []
    for at in reversed(range(len(support.nodes))):
        if at not in support.folded and not wanted.isdisjoint(support.nodes[at].output):
            live.append(at)
            wanted.update(support.reads[at])
    return live[::-1]


def _can_cross(support: SupportAnalysis, name: str) -> bool:
    tensor = support.tensor(name)
    return tensor is not None and tensor.size > 0 and is_port_type(tensor.dtype) and "\0" not in name


def _follow_wide_integers(support: SupportAnalysis, live: list[int], cpu: set[int]) -> None:
    """Nothing says that a number from the CPU fits the HTP's int32, so its readers stay with it."""
    for at in live:
        from_cpu = (support.tensor(name) for name in support.reads[at] if support.producer.get(name) in cpu)
        if any(x is None or x.dtype.name in ("int64", "uint64", "uint32") for x in from_cpu):
            cpu.add(at)


def _parts(support: SupportAnalysis, live: list[int], cpu: set[int]) -> list[Part]:
    """A node's part is the number of times that a path to it enters the HTP. No split can have fewer."""
    stage: dict[int, int] = {}
    for at in live:
        before = [each for name in support.reads[at] if (each := support.producer.get(name, -1)) in stage]
        entries = (stage[each] + (each in cpu and at not in cpu) for each in before)
        stage[at] = max(entries, default=0) if at in cpu else max([1, *entries])
    place = {at: 0 if at in cpu else stage[at] for at in live}
    members = defaultdict[int, list[int]](list)  # the nodes of each part, where part 0 is the CPU
    taken = defaultdict[int, dict[str, None]](dict)  # the tensors that each part reads from outside, in order
    for at in live:
        members[place[at]].append(at)
        foreign = (name for name in support.reads[at] if place.get(support.producer.get(name, -1)) != place[at])
        taken[place[at]].update({name: None for name in foreign if support.constant(name) is None})
    handed_on = {*support.outputs, *(name for names in taken.values() for name in names)}
    # The binary of a model that is not split lists its inputs and outputs in the model's order.
    rank = {name: at for at, name in enumerate([*(port.name for port in support.inputs), *support.outputs])}

    def ordered(names: Iterable[str]) -> tuple[str, ...]:
        return tuple(sorted(names, key=lambda name: rank.get(name, len(rank))))

    return [
        Part(
            tuple(nodes),
            ordered(taken[number]),
            ordered(name for at in nodes for name in support.nodes[at].output if name in handed_on),
        )
        for number, nodes in sorted(members.items())
        if number
    ]
