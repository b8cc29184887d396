"""What runs a job, and what became of it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, Protocol

from qnnconv.jobs.manifest import Job
from qnnconv.outputs.result import Measurement, Result


class Runner(Protocol):
    slots: int  # how many jobs it takes at once

    def deliver(self, job: Job, keep: Sequence[Path], accept: Callable[[Result], None]) -> Result:
        """As `conversion.deliver`."""

    def close(self) -> None:
        """Stop the jobs that are running, and start no more."""


@dataclass
class Outcome:
    name: str
    status: Literal["passed", "failed", "error"] = "passed"  # an error is a crash or a time-out
    problems: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    seconds: float = 0.0
    result: Result | None = None
    change_percent: dict[str, float] = field(default_factory=dict)  # in cycles and size, since the baseline
    device: Measurement | None = None
