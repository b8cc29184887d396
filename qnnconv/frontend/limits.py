"""How far a model may expand. A small file can ask for any amount of work through loops, functions and constants."""

from collections.abc import Iterable, Mapping

from qnnconv.errors import Refusal
from qnnconv.frontend.proto import pb
from qnnconv.frontend.topology import FunctionKey, all_nodes, function_key
from qnnconv.graph import Tensor

MAX_NODES = 200_000  # once functions are expanded and loops unrolled
MAX_STEPS = 10_000  # of one Loop, Scan or recurrent op, and items in one sequence
MAX_NESTING = 48  # of functions and subgraphs together
MAX_RANK = 32  # half of NumPy's, as some ops double it on the way
MAX_FOLDED = 2**28  # elements in one constant that is computed from smaller ones
MAX_FOLDED_IN_ALL = 2**32  # and in all of them together


class OverLimit(Refusal):
    """Ends the walk, because going on would repeat the work that led here."""


def require_steps(count: int) -> None:
    if count > MAX_STEPS:
        cure = "Convert a shorter run and call it repeatedly, or use --cpu-fallback"
        raise Refusal(f"it would be unrolled into too many steps: the limit is {MAX_STEPS:,}", cure)


def require_depth(depth: int) -> None:
    if depth > MAX_NESTING:
        raise OverLimit(f"functions and subgraphs are recursive, or nested more than {MAX_NESTING} deep")


class Budget:
    """What one translation has used."""

    def __init__(self, functions: "Mapping[FunctionKey, pb.FunctionProto]") -> None:
        self.nodes = 0
        self._functions = functions
        self._function_sizes: dict[FunctionKey, int] = {}
        self._folded: set[Tensor] = set()
        self._folded_elements = 0

    def spend(self, nodes: int) -> None:
        self.foresee(nodes)
        self.nodes += nodes

    def foresee(self, nodes: int) -> None:
        """Refuse now what would run out later."""
        if self.nodes + nodes > MAX_NODES:
            raise OverLimit(
                f"the model is too large: with functions expanded and loops unrolled it exceeds {MAX_NODES:,} nodes",
                "Convert it in pieces with --outputs, or use --cpu-fallback",
            )

    def function_size(self, key: FunctionKey, depth: int = 0) -> int:
        """How many nodes a call expands to, counting every branch and loop body once."""
        if key not in self._function_sizes:
            require_depth(depth)
            self._function_sizes[key] = 0  # a call to itself may end on a constant, which only the walk can tell
            called = map(function_key, all_nodes(self._functions[key].node))
            sizes = (self.function_size(each, depth + 1) if each in self._functions else 0 for each in called)
            self._function_sizes[key] = sum(1 + size for size in sizes)
        return self._function_sizes[key]

    def admit_constant(self, constant: Tensor, sources: Iterable[object]) -> None:
        """Large constants are computed only when they are needed, so this comes before they take any memory."""
        held = sum(x.size for x in sources if isinstance(x, Tensor) and x.is_constant)
        if constant.size <= held or constant in self._folded:
            return
        if constant.size > MAX_FOLDED:
            shape = list(constant.shape)
            raise Refusal(f"a computed constant of shape {shape} is too large: the limit is {MAX_FOLDED:,} elements")
        self._folded.add(constant)
        self._folded_elements += constant.size
        if self._folded_elements > MAX_FOLDED_IN_ALL:
            raise OverLimit(
                f"the model's computed constants are too large: together they exceed {MAX_FOLDED_IN_ALL:,} elements"
            )
