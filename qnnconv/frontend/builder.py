"""The base class of op builders."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeAlias

from qnnconv.errors import Refusal
from qnnconv.frontend.proto import pb
from qnnconv.frontend.reader import NEWEST_OPSET
from qnnconv.frontend.registry import builders, register
from qnnconv.graph import Tensor, Trait

if TYPE_CHECKING:
    from qnnconv.frontend.walk import Scope

__all__ = ["OpBuilder", "Value", "builders", "register"]
MAX_LIST = 2**20

# An ONNX value: a tensor, a sequence, or an absent optional.
Value: TypeAlias = Tensor | list[Tensor] | None


class OpBuilder:
    """Translates one ONNX op. The first line of a subclass's docstring states its limits to users.

    `build` takes the node's inputs as positional tensors, None where one is left out, and its attributes as
    keywords. It returns a value, or a tuple with one for each output.
    """

    build: Callable[..., Any]

    def __init__(self, scope: "Scope", node: "pb.NodeProto", opset: int) -> None:
        self.scope, self.model, self.node = scope, scope.model, node
        self.opset = opset  # of the node's own domain

    def require(self, condition: object, reason: str, cure: str = "") -> None:
        if not condition:
            raise Refusal(reason, cure)

    def expect(self, x: Tensor, least: int, most: int) -> None:
        """The op is defined only for these values of `x`, so inputs that are made up for it keep within them."""
        if (source := x.before(Trait.RESHUFFLE, Trait.CAST)).op == "Input":
            x.graph.domains[str(source.name)] = least, most

    def ints(self, given: Tensor | list[int], what: str) -> list[int]:
        """Numbers that must be known when converting, whether they came as an input or as an attribute."""
        return [int(number) for number in self.numbers(given, what)]

    def numbers(self, given: Tensor | list[Any], what: str) -> list[Any]:
        if not isinstance(given, Tensor):
            return given
        cure = "If it comes from a model input, fix that with --constant; otherwise use --cpu-fallback"
        self.require(given.is_constant, f"its {what} is only known at run time, and the HTP needs it fixed", cure)
        self.require(given.size <= MAX_LIST, f"its {what} has {given.size:,} numbers, which is too many")
        return given.value.ravel().tolist()

    def wants(self, output: int) -> bool:
        """Whether the node has this optional output."""
        return output < len(self.node.output) and bool(self.node.output[output])

    def call(self, op: str, *inputs: Value, outputs: int = 1, **attributes: Any) -> Any:
        """Build another standard ONNX op, as its newest version defines it."""
        if ("", op) not in builders():
            results = self.scope.run_standard(op, inputs, outputs, attributes)
            return results[0] if outputs == 1 else tuple(results)
        node = pb.NodeProto(op_type=op, output=["wanted"] * outputs)
        return builders()["", op](self.scope, node, NEWEST_OPSET).build(*inputs, **attributes)
