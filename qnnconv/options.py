"""Everything that a user can choose about a conversion. The command line, the API and manifests share these names."""

import math
import os
import re
import typing
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any, Concatenate, Literal, NamedTuple, ParamSpec, TypeAlias, TypeVar, get_args

from qnnconv.errors import UsageError
from qnnconv.files import PathLike
from qnnconv.sdk.chips import DEFAULT_SOC

if TYPE_CHECKING:
    from numpy.typing import ArrayLike
    from onnx import ModelProto

    from qnnconv.samples.arrays import Arrays

ModelSource: TypeAlias = "PathLike | ModelProto"
DEFAULT_MIN_SNR = 30.0

PrecisionName = Literal["fp16", "w8a8", "w8a16", "w4a16", "w8f16"]


class Precision(NamedTuple):
    """The bits of quantized weights and activations. None is fp16."""

    weights: int | None
    activations: int | None


def _bits(letter: str, name: str) -> int | None:
    return int(found[1]) if (found := re.search(rf"{letter}(\d+)", name)) else None


PRECISIONS = {name: Precision(_bits("w", name), _bits("a", name)) for name in get_args(PrecisionName)}


def _is_range(ends: Any) -> bool:
    try:
        low, high = ends
        return math.isfinite(low) and math.isfinite(high) and bool(low <= high)
    except (TypeError, ValueError):
        return False


def wants_estimates(estimate: bool | None, verify: bool | None) -> bool:
    return verify is not False if estimate is None else estimate


@dataclass(frozen=True)
class Options:
    output: PathLike | None = None
    _: KW_ONLY
    soc: str = DEFAULT_SOC
    sdk: PathLike | None = None

    input_shapes: Mapping[str, Sequence[int]] = field(default_factory=dict)
    dims: Mapping[str, int] = field(default_factory=dict)
    constants: Mapping[str, "ArrayLike"] = field(default_factory=dict)
    outputs: Sequence[str] = ()

    precision: Literal[PrecisionName, "auto"] = "fp16"
    calibration: "Arrays | None" = None
    calibration_method: Literal["auto", "minmax", "percentile", "mse"] = "auto"
    encodings: PathLike | None = None
    save_encodings: PathLike | None = None
    rounding: Literal["even", "up", "away"] = "even"

    io_layout: Literal["model", "nhwc"] = "model"
    io_type: Literal["model", "float16", "quantized"] = "model"

    cpu_fallback: bool = False
    cpu_nodes: Sequence[str] = ()  # patterns of node names and ops
    embed: bool = True  # whether an EPContext model holds its binaries, or has them beside it
    share_scratch: bool = False  # whether its binaries share one spill-fill buffer, which only a device can do

    tune: bool = False
    tune_seconds: float = 120.0
    tuning: PathLike | None = None

    inputs: "Arrays | None" = None
    input_ranges: Mapping[str, Sequence[float]] = field(default_factory=dict)  # the least and greatest value of each
    verify: bool | None = None  # None checks at a bounded cost, True runs the whole binary, and False runs none of it
    min_snr: float | None = None

    estimate: bool | None = None  # whether to compile more for the nearest chip's time and for profiles
    report: PathLike | None = None
    dump_graph: PathLike | None = None
    cache: bool = True
    verbose: int = 0  # 1 shows the SDK's log, and 2 also the graph after each stage
    progress: Callable[[str], None] = lambda stage: None  # told the name of each stage as it starts

    def __post_init__(self) -> None:
        for name, values in CHOICES.items():
            if getattr(self, name) not in values:
                raise UsageError(f"{name} is one of {', '.join(values)}, not {getattr(self, name)!r}")
        for name in SAMPLES:
            if not isinstance(given := getattr(self, name), Mapping | Sequence | os.PathLike | None):
                from qnnconv.samples.reading import repeatable

                object.__setattr__(self, name, repeatable(given))  # a conversion reads its samples many times
        for name in ("outputs", "cpu_nodes"):
            if isinstance(getattr(self, name), str):
                raise UsageError(f"{name} is a list of names, not one string")
        for name, ends in self.input_ranges.items():
            if not _is_range(ends):
                raise UsageError(f"the range of input {name!r} is two finite numbers, the lower first, not {ends!r}")
        if (self.cpu_fallback or self.cpu_nodes) and not str(self.output).lower().endswith(".onnx"):
            raise UsageError("--cpu-fallback and --cpu-nodes write a model for ONNX Runtime. End -o in .onnx")

    @property
    def quantizes(self) -> bool:
        files = (self.calibration, self.encodings, self.save_encodings)
        return self.precision != "fp16" or any(file is not None for file in files)

    @property
    def reports_html(self) -> bool:
        return Path(self.report or "").suffix.lower() in (".html", ".htm")

    def require_consistent_quantizing(self) -> None:
        if (self.precision == "auto" or PRECISIONS[self.precision].activations) and self.calibration is None:
            raise UsageError(
                f"--precision {self.precision} needs real inputs to find its ranges. Give them with --calibration"
            )
        if self.precision == "auto" and self.min_snr is None:
            raise UsageError("--precision auto needs an accuracy to reach. Give it with --min-snr, such as 20")
        if self.encodings is not None and self.save_encodings is not None:
            raise UsageError("--save-encodings writes what calibration found, so it does not go with --encodings")
        if self.quantizes and self.precision == "fp16" and self.encodings is None:
            raise UsageError("--calibration and --save-encodings need a --precision to quantize to")


TYPES: dict[str, Any] = {each.name: each.type for each in fields(Options)}
CHOICES = {name: get_args(kind) for name, kind in TYPES.items() if typing.get_origin(kind) is Literal}
READ = ("calibration", "encodings", "tuning", "inputs")  # the options that may name a file to read
SAMPLES = ("inputs", "calibration")  # those that `GivenSamples` reads
WRITTEN = ("output", "save_encodings", "report", "dump_graph")


def named_paths(options: Options, names: Sequence[str]) -> dict[str, Path]:
    """The paths that those options hold."""
    values = {name: getattr(options, name) for name in names}
    return {name: Path(value) for name, value in values.items() if isinstance(value, str | os.PathLike)}


P = ParamSpec("P")
M = TypeVar("M")
R = TypeVar("R")
T = TypeVar("T")


def with_keywords(function: Callable[[M, T], R], options: Callable[P, T]) -> Callable[Concatenate[M, P], R]:
    """Turn f(model, options) into f(model, **options), keeping the keywords' types for editors and type checkers."""

    def call(model: M, /, *args: P.args, **keywords: P.kwargs) -> R:
        return function(model, options(*args, **keywords))

    call.__doc__ = function.__doc__
    return call
