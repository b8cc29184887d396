"""Everything that a user can choose about a conversion. The command line, the API and manifests share these names."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, fields
from typing import TYPE_CHECKING, Concatenate, Literal, ParamSpec, TypeAlias, TypeVar, get_args, get_origin

from qnnconv.chips import DEFAULT_SOC
from qnnconv.errors import UsageError
from qnnconv.files import PathLike

if TYPE_CHECKING:
    from numpy.typing import ArrayLike
    from onnx import ModelProto

    from qnnconv.arrays import Arrays
    from qnnconv.graph import Array

ModelSource: TypeAlias = "PathLike | ModelProto"
DEFAULT_MIN_SNR = 30.0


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

    precision: Literal["fp16", "w8a8", "w8a16", "w4a16", "w8f16", "auto"] = "fp16"
    calibration: "Arrays | Sequence[Mapping[str, Array]] | None" = None
    calibration_method: Literal["auto", "minmax", "percentile", "mse"] = "auto"
    encodings: PathLike | None = None
    save_encodings: PathLike | None = None
    rounding: Literal["even", "up", "away"] = "even"

    io_layout: Literal["model", "nhwc"] = "model"
    io_type: Literal["model", "float16", "quantized"] = "model"

    cpu_fallback: bool = False
    cpu_nodes: Sequence[str] = ()  # patterns of node names and ops
    embed: bool = True  # whether an EPContext model holds its binaries, or has them beside it

    tune: bool = False
    tune_seconds: float = 120.0
    tuning: PathLike | None = None

    inputs: "Arrays | None" = None
    verify: bool = False
    min_snr: float | None = None

    report: PathLike | None = None
    dump_graph: PathLike | None = None
    cache: bool = True
    verbose: bool = False
    progress: Callable[[str], None] = lambda stage: None  # told the name of each stage as it starts

    def __post_init__(self) -> None:
        for each in fields(self):
            if get_origin(each.type) is Literal and (value := getattr(self, each.name)) not in get_args(each.type):
                raise UsageError(f"{each.name} is one of {', '.join(get_args(each.type))}, not {value!r}")
            if each.name in ("outputs", "cpu_nodes") and isinstance(getattr(self, each.name), str):
                raise UsageError(f"{each.name} is a list of names, not one string")
        if (self.cpu_fallback or self.cpu_nodes) and not str(self.output).lower().endswith(".onnx"):
            raise UsageError("--cpu-fallback and --cpu-nodes write a model for ONNX Runtime. End -o in .onnx")

    @property
    def quantizes(self) -> bool:
        files = (self.calibration, self.encodings, self.save_encodings)
        return self.precision != "fp16" or any(file is not None for file in files)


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
