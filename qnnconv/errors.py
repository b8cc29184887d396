"""What can go wrong, as data that the command line and programs can both use."""

from collections.abc import Iterable
from typing import NamedTuple

MAX_OBSTACLES_SHOWN = 200


class QnnconvError(Exception):
    """A failure whose message names the cause, and the cure where there is one."""


class UsageError(QnnconvError):
    """The options contradict each other or name something that does not exist."""


class SdkError(QnnconvError):
    """Qualcomm's SDK is missing, refused a call, or crashed."""


class SdkKilled(SdkError):
    """The SDK's process was stopped from outside, as when memory runs out."""


class BuilderCrash(QnnconvError):
    """A bug in an op builder, ours or a plug-in's. The node is not at fault, so it is no obstacle."""


class Refusal(QnnconvError):
    """Raised by a builder or a rewrite about the node at hand. The caller adds the node's name."""

    def __init__(self, reason: str, cure: str = "") -> None:
        super().__init__(reason)
        self.reason, self.cure = reason, cure


def how_it_ended(status: int, advice: str = "") -> str:
    """Words for a child process's exit status. Signal 9 is how Linux stops a process when memory runs out."""
    hint = f" (the system may have run out of memory{advice})" if status == -9 else ""
    return f"signal {-status}{hint}" if status < 0 else f"exit status {status}"


class Origin(NamedTuple):
    """The ONNX node that a piece of the graph came from. A node with no name goes by its first output's."""

    node: str
    op: str


class Obstacle(NamedTuple):
    """Why one node cannot be converted."""

    node: str
    op: str
    reason: str
    cure: str = ""

    def __str__(self) -> str:
        return f"{self.node!r} ({self.op}): {self.reason}" + (f". {self.cure}" if self.cure else "")


class UnsupportedModel(QnnconvError):
    """Every node that stands in the way of a conversion."""

    def __init__(self, obstacles: Iterable[Obstacle]) -> None:
        self.obstacles = list(dict.fromkeys(obstacles))
        super().__init__(self.obstacles)

    def __str__(self) -> str:
        count = len(self.obstacles)
        lines = [f"  {obstacle}" for obstacle in self.obstacles[:MAX_OBSTACLES_SHOWN]]
        if count > len(lines):
            lines.append(f"  and {count - len(lines)} more, which `qnnconv check` lists")
        return "\n".join([f"{count} {'node' if count == 1 else 'nodes'} cannot go to the HTP:", *lines])


class SdkRejection(UnsupportedModel):
    """The nodes that the SDK itself refuses."""
