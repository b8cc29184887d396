"""The engine that applies rules. A rule gets a tensor and returns one with the same values, or None to decline."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator

from qnnconv.errors import Obstacle, Refusal, UnsupportedModel
from qnnconv.graph.graph import Graph
from qnnconv.graph.ops import Kind, Trait, ops_with
from qnnconv.graph.tensor import Tensor

# Rules that undo each other would otherwise hang a conversion, and fill the memory.
STEPS_PER_TENSOR, SPARE_STEPS = 100, 100_000
_LOOP_CURE = "This is a fault in qnnconv. Meanwhile --cpu-nodes can keep the node on the CPU"

Root = str | Kind | Trait  # what a rule starts from: an op, or every op of a kind or with a trait
Rule = Callable[[Tensor], Tensor | None]


class Rules:
    """A set of rules, each filed under the ops or kinds of op that it starts from. Use an instance as a decorator."""

    def __init__(self, *included: "Rules") -> None:
        self.entries: list[tuple[tuple[Root, ...], Rule]] = [e for rules in included for e in rules.entries]

    def __call__(self, *roots: Root) -> Callable[[Rule], Rule]:
        def add(rule: Rule) -> Rule:
            self.entries.append((roots, rule))
            return rule

        return add

    def by_op(self, disabled: frozenset[str]) -> dict[str, list[Rule]]:
        table = defaultdict(list)
        for roots, rule in self.entries:
            if rule.__name__ not in disabled:
                for op in ops_with(*roots):
                    table[op].append(rule)
        return table


def rewrite(graph: Graph, rules: Rules, *, once: bool = False) -> None:
    """Apply rules from inputs to outputs until none matches; with `once`, never to what a rule has made.

    Each Refusal is noted against its node, and they are raised together at the end.
    """
    graph.prune()
    table = rules.by_op(graph.disabled_rules)
    obstacles = []
    queue = deque(tensor for tensor in graph.order() if tensor.inputs)
    waiting, rewired = set(queue), set[Tensor]()
    steps_left = STEPS_PER_TENSOR * len(queue) + SPARE_STEPS
    while queue:
        tensor = queue.popleft()
        waiting.discard(tensor)
        if tensor.detached or not (tensor.op in table or tensor in rewired):
            continue
        readers = list(tensor.readers)
        try:
            with graph.at(tensor.origin):
                new = _replacement(tensor, table.get(tensor.op, ()), tensor in rewired)
        except Refusal as refusal:
            new = None
            obstacles.append(obstacle_at(tensor, refusal.reason, refusal.cure))
        rewired.discard(tensor)
        if new is not None:
            if (steps_left := steps_left - 1) < 0:
                raise UnsupportedModel([obstacle_at(tensor, "rewriting it does not come to an end", _LOOP_CURE)])
            graph.replace(tensor, new, readers)
            rewired.update(readers)
            if not once:
                made = [x for x in dict.fromkeys([*graph.fresh, new]) if x not in waiting and x.inputs]
                queue.extendleft(reversed(made))
                queue.extend(reader for reader in readers if reader not in waiting)
                waiting.update(made, readers)
        graph.prune()
    if obstacles:
        raise UnsupportedModel(obstacles)


def _replacement(tensor: Tensor, rules: Iterable[Rule], rewired: bool) -> Tensor | None:
    # New inputs may have made it constant, or equal to another op.
    if rewired and tensor.name is None and (known := tensor.graph.equivalent(tensor)) is not tensor:
        return known
    for rule in rules:
        if (new := rule(tensor)) is not None and new is not tensor:
            tensor.graph.rewrites[rule.__name__] += 1
            return new
    return None


def obstacle_at(tensor: Tensor, reason: str, cure: str = "") -> Obstacle:
    node, op = tensor.origin or (tensor.name or "", tensor.op)
    return Obstacle(node, op, reason, cure)


def either_order(tensor: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """The operands of a commutative op, both ways round."""
    first, second = tensor.inputs
    yield first, second
    yield second, first
