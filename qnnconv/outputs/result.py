"""What a conversion reports."""

from dataclasses import dataclass, field

from qnnconv.checking.layer_table import Layers
from qnnconv.profiling.table import Profile
from qnnconv.samples.arrays import Port
from qnnconv.sdk.compiler import Estimate


@dataclass(frozen=True)
class InputRange:
    """What is known of the values that an input may take. Each field is None where nothing is."""

    checked: tuple[float, float] | None  # the least and greatest value that the binary was checked on
    headroom: float | None  # on those inputs, the factor by which the largest value computed stayed below fp16's limit
    proven: float | None  # nothing overflows while no input is larger in magnitude than its own figure
    proven_integers: int | None  # as `proven`, for the arithmetic in int32 alone
    least: float | None  # `run` refuses smaller values, which the binary would misread
    greatest: float | None


@dataclass
class Result:
    output: str
    soc: str
    sdk_version: str  # the device's runtime must be at least this new
    size_bytes: int
    inputs: list[Port]
    outputs: list[Port]
    estimate: Estimate | None  # None where the SDK has no estimator for the SoC
    ops: dict[str, int]  # how many of each the SDK was given
    rewrites: dict[str, int]  # how often each fired
    notes: list[str] = field(default_factory=list)  # such as where the binary's ports differ from the model's
    snr_db: dict[str, float] = field(default_factory=dict)  # by output, where it was measured
    input_ranges: dict[str, InputRange] = field(default_factory=dict)  # for the inputs that hold numbers
    layers: Layers | None = None  # measured for an HTML report with --verify
    floor_cycles: int | None = None  # the least that arithmetic and memory traffic allow, where the limits are known
    nearest_estimate: Estimate | None = None  # where `estimate` is None: the same graph's on the chip that it names
    scratch_bytes: int = 0  # the spill-fill buffer that a device allocates beside the binary
    cached: bool = False  # whether it came from the cache
    profile: Profile | None = None  # measured for an HTML report, or for an estimate far above its floor
