"""What a user can choose about a bundle."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Literal

from qnnconv.chips import DEFAULT_SOC
from qnnconv.errors import UsageError
from qnnconv.files import PathLike

BYTES_PER_WEIGHT = {"fp16": 2, "w8f16": 1, "w8a16": 1, "w4a16": 1}  # a binary may hold 4-bit weights one to a byte
DEFAULT_CONTEXT, DEFAULT_CHUNK, DEFAULT_PART_MB, DEFAULT_CALIBRATION_TOKENS = 1024, 128, 512, 2048


@dataclass(frozen=True)
class BundleOptions:
    output: PathLike
    _: KW_ONLY
    soc: str = DEFAULT_SOC
    context: int | None = None  # the prompt and the answer together, in tokens
    chunk: int | None = None  # tokens in one run of the prefill graph
    precision: Literal["fp16", "w8f16", "w8a16", "w4a16"] = "fp16"
    calibration: PathLike | None = None  # a text file
    calibration_tokens: int = DEFAULT_CALIBRATION_TOKENS
    part_mb: float = DEFAULT_PART_MB
    tokenizer: PathLike | None = None
    emulator: bool = True  # whether to write the twins that the x86 emulator runs
    sdk: PathLike | None = None
    verbose: bool = False
    progress: Callable[[str], None] = lambda stage: None

    def __post_init__(self) -> None:
        if self.precision not in BYTES_PER_WEIGHT:
            raise UsageError(f"--precision is one of {list(BYTES_PER_WEIGHT)}, not {self.precision!r}")
        if self.quantizes_activations and self.calibration is None:
            raise UsageError(f"{self.precision} needs text like the prompts that it will see. Give --calibration FILE")
        if not all(n is None or n > 0 for n in (self.context, self.chunk, self.calibration_tokens, self.part_mb)):
            raise UsageError("--context, --chunk, --calibration-tokens and --part-mb must be positive")

    @property
    def quantizes_activations(self) -> bool:
        return self.precision.endswith("a16")

    def lengths(self, longest: int | None) -> tuple[int, int]:
        """The context and the chunk, for a model with so many positions."""
        context = self.context or min(DEFAULT_CONTEXT, longest or DEFAULT_CONTEXT)
        chunk = self.chunk or min(DEFAULT_CHUNK, context // 2)
        if longest and context > longest:
            raise UsageError(f"--context is {context}, but the model has only {longest} positions")
        if not 1 < chunk < context:
            raise UsageError(f"--chunk is {chunk}, but must be at least 2 and shorter than the context of {context}")
        return context, chunk
