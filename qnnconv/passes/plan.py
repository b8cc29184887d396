"""Everything that decides which binary a graph becomes. Tuning and automatic precision are searches over plans."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from enum import IntEnum
from typing import NamedTuple

from qnnconv.graph import Graph
from qnnconv.options import DEFAULT_MIN_SNR, PRECISIONS, Options, Precision
from qnnconv.sdk.chips import DEFAULT_SOC, Soc, find_soc

TOKEN_HEIGHTS = (8, 16, 24, 32)


class Choices(NamedTuple):
    """The decisions whose fastest value differs from model to model. `--tune` searches them."""

    level: int | None = None  # the SDK's optimisation level; None picks one from the graph's structure
    token_height: int | None = None  # of the images that tokens are folded into; None picks one for each length
    split_heads: bool = True
    widest_output: int = 2048  # the most channels that each part of a very wide product writes
    # These rewrites go by a model of the chip's costs, and so can lose.
    pack_images: bool = True  # thin images into blocks, and short ones into one
    keep_feature_maps: bool = True  # for a detector's head
    fill_tiles: bool = True  # by reshaping for elementwise ops and short sums
    transpose_early: bool = True  # before an image is enlarged


class Care(IntEnum):
    """How the activations that the HTP takes from coarse tables are computed. Each is slower than the one before."""

    BY_SIMULATION = 0
    UNFUSED = 1
    WRITTEN_OUT = 2


class DecoderPorts(NamedTuple):
    """Where the graphs of a language model keep what quantizing has to treat specially."""

    past_prefix: str  # before an output's name, it names the input that holds that output's cache
    mask: str
    logits: str


@dataclass(frozen=True)
class Plan:
    soc: Soc = field(default_factory=lambda: find_soc(DEFAULT_SOC))
    choices: Choices = field(default_factory=Choices)
    disabled_rules: frozenset[str] = frozenset()
    forms: tuple[tuple[Hashable, str], ...] = ()  # the signature of some ops, and the other form that they take
    care: Care = Care.BY_SIMULATION
    min_snr: float = DEFAULT_MIN_SNR
    io_layout: str = "model"
    io_type: str = "model"
    emulator_binary: bool = True  # whether graphs that share weights are also compiled without, for the emulator

    precision: str = "fp16"
    precision_by_graph: Mapping[str, str] = field(default_factory=dict)  # where the graphs of one binary differ
    precision_by_group: Mapping[int, str] = field(default_factory=dict)  # a mix, over the groups of `groups_of`
    calibration_method: str = "auto"
    keeps_weights: bool = False  # forbids balancing and bias correction, which change weights
    decoder: DecoderPorts | None = None

    @classmethod
    def from_options(cls, options: Options) -> "Plan":
        """For `--precision auto` it is where the search starts."""
        return cls(
            soc=find_soc(options.soc, options.sdk),
            min_snr=DEFAULT_MIN_SNR if options.min_snr is None else options.min_snr,
            io_layout=options.io_layout,
            io_type=options.io_type,
            precision="w8a8" if options.precision == "auto" else options.precision,
            calibration_method=options.calibration_method,
            keeps_weights=options.save_encodings is not None,  # an encodings file cannot describe changed weights
        )

    def precision_of(self, graph: Graph) -> Precision:
        """Of a mix, the narrowest."""
        return PRECISIONS[self.precision_by_graph.get(graph.name, self.precision)]

    def stays_float(self, graph: Graph) -> bool:
        """Whether no activation is quantized, by this plan or by the model itself."""
        return not self.precision_of(graph).activations and all(x.op != "FakeQuantize" for x in graph.order())
