"""One walk over the model, to learn each tensor's type and which nodes the HTP cannot have."""

from collections.abc import Sequence
from fnmatch import fnmatchcase

from qnnconv.errors import BuilderCrash, Obstacle, UnsupportedModel, UsageError
from qnnconv.frontend.inference import type_of
from qnnconv.frontend.proto import pb
from qnnconv.frontend.reader import Model
from qnnconv.frontend.topology import all_nodes, origin_of, reads
from qnnconv.frontend.translate import begin, output_names
from qnnconv.graph import Tensor
from qnnconv.graph.names import NamePool
from qnnconv.options import Options


class SupportAnalysis:
    """A node is known by its index in `nodes`, which are in topological order."""

    def __init__(self, source: Model, options: Options) -> None:
        self.source = source
        self.outputs = output_names(source, options)
        self.scope, self.nodes, self.inputs = begin(source, options)
        self.fixed_inputs = set(options.constants)
        self.reads = [list(dict.fromkeys(reads(node))) for node in self.nodes]
        self.producer = {name: at for at, node in enumerate(self.nodes) for name in node.output if name}
        self.on_cpu = set[int]()
        self.folded = set[int]()  # nodes that give only constants
        self.obstacles: list[Obstacle] = []  # of the nodes that the user did not choose for the CPU
        for at, chosen in enumerate(_matches(self.nodes, options.cpu_nodes)):
            self._visit(at, chosen)
        inner = (name for node in all_nodes(self.nodes) for name in (node.name, *node.input, *node.output))
        self.names = NamePool([*self.scope.values, *inner])

    def tensor(self, name: str) -> Tensor | None:
        value = self.scope.peek(name)
        return value if isinstance(value, Tensor) else None

    def constant(self, name: str) -> Tensor | None:
        """The value of an initializer, of a fixed input or of a folded node."""
        tensor = self.tensor(name)
        computed = name in self.producer and self.producer[name] not in self.folded
        return tensor if tensor is not None and tensor.is_constant and not computed else None

    def _visit(self, at: int, chosen: bool) -> None:
        scope, model, node = self.scope, self.scope.model, self.nodes[at]
        failures, noted = model.failures, len(model.obstacles)
        spent = model.budget.nodes
        try:
            scope.walk([node])
        except UnsupportedModel as too_large:  # the CPU need not unroll it
            model.obstacles, model.budget.nodes = too_large.obstacles, spent
            scope.skip(node)
        except BuilderCrash:
            if not chosen:
                raise
            scope.skip(node)
        outputs = [name for name in node.output if name]
        failed = model.failures > failures
        if not failed and all((x := self.tensor(name)) is not None and x.is_constant for name in outputs):
            self.folded.add(at)
        elif failed or chosen:
            self.on_cpu.add(at)
            self.obstacles += [] if chosen else model.obstacles[noted:]
            for name in outputs:
                if not failed or isinstance(scope.peek(name), list):
                    scope.values[name] = scope.stand_in(type_of(scope.peek(name)))


def _matches(nodes: "Sequence[pb.NodeProto]", patterns: Sequence[str]) -> list[bool]:
    """Whether each node, or one in its subgraphs, has a name or an op that fits a pattern."""
    labels = [{label for inner in all_nodes([node]) for label in origin_of(inner)} for node in nodes]
    chosen = [False] * len(nodes)
    for pattern in patterns:
        found = [pattern in each or any(fnmatchcase(label, pattern) for label in each) for each in labels]
        if not any(found):
            raise UsageError(f"--cpu-nodes {pattern!r} fits no node's name or op. A * stands for any text")
        chosen = [a or b for a, b in zip(chosen, found)]
    return chosen
