"""What a user can choose about a bundle."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass

from qnnconv.errors import UsageError
from qnnconv.files import PathLike
from qnnconv.options import PRECISIONS, PrecisionName
from qnnconv.sdk.chips import DEFAULT_SOC

BUNDLE_PRECISIONS = [name for name, bits in PRECISIONS.items() if bits.activations != 8]
DEFAULT_CONTEXT, DEFAULT_CHUNK, DEFAULT_PART_MB, DEFAULT_CALIBRATION_TOKENS = 1024, 128, 512, 2048


@dataclass(frozen=True)
class BundleOptions:
    output: PathLike
    _: KW_ONLY
    soc: str = DEFAULT_SOC
    context: int | None = None  # the prompt and the answer together, in tokens
    chunk: int | None = None  # tokens in one run of the prefill graph
    precision: PrecisionName = "fp16"
    calibration: PathLike | None = None  # a text file
    calibration_tokens: int = DEFAULT_CALIBRATION_TOKENS
    part_mb: float = DEFAULT_PART_MB
    tokenizer: PathLike | None = None
    emulator: bool = True  # whether to write the second binaries that the x86 emulator runs
    verify: bool | None = None  # as for `convert`
    min_snr: float | None = None
    estimate: bool | None = None  # as for `convert`
    sdk: PathLike | None = None
    verbose: int = 0
    progress: Callable[[str], None] = lambda stage: None

    def __post_init__(self) -> None:
        if self.precision not in BUNDLE_PRECISIONS:
            raise UsageError(f"--precision is one of {BUNDLE_PRECISIONS}, not {self.precision!r}")
        if PRECISIONS[self.precision].activations and self.calibration is None:
            raise UsageError(f"{self.precision} needs text like the prompts that it will see. Give --calibration FILE")
        if not all(n is None or n > 0 for n in (self.context, self.chunk, self.calibration_tokens, self.part_mb)):
            raise UsageError("--context, --chunk, --calibration-tokens and --part-mb must be positive")

    def lengths(self, longest: int | None) -> tuple[int, int]:
        """The context and the chunk, for a model with so many positions."""
        context = self.context or min(DEFAULT_CONTEXT, longest or DEFAULT_CONTEXT)
        chunk = self.chunk or min(DEFAULT_CHUNK, context // 2)
        if longest and context > longest:
            raise UsageError(f"--context is {context}, but the model has only {longest} positions")
        if not 1 < chunk < context:
            raise UsageError(f"--chunk is {chunk}, but must be at least 2 and shorter than the context of {context}")
        return context, chunk
