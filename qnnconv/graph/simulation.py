"""Running a graph in numpy with the chip's arithmetic, to learn what error is to be expected of a sound binary."""

import math
from collections.abc import Callable, Iterable, Mapping
from enum import Enum, auto
from typing import NamedTuple

import numpy as np

from qnnconv.graph.decisions import is_decision, regret_db
from qnnconv.graph.encoding import Encoding
from qnnconv.graph.graph import Graph
from qnnconv.graph.interpret import evaluate, trace
from qnnconv.graph.ops import OPS, Trait
from qnnconv.graph.ops.blocks import blockwise
from qnnconv.graph.tensor import Tensor
from qnnconv.graph.types import FLOAT16, FLOAT32, FP16_MAX, Array

CHIP_MAX = 2 * FP16_MAX  # the HTP has no infinity, and uses fp16's last exponent for numbers

# The largest error of each activation's table on the emulator: alone, and fused into the product before it.
_TABLE_ERRORS = {"Gelu": (7e-4, 4e-3), "Sigmoid": (3e-4, 3e-3), "Tanh": (5e-4, 8e-3), "HardSwish": (0, 2e-3)}
_TABLE_ERRORS |= dict.fromkeys(("Atan", "Sin", "Cos", "Elu"), (5e-4, 5e-4))
_ONLY_ROUND = (Trait.RESHUFFLE, Trait.CAST, "Quantize", "Convert", "FakeQuantize", "QuantizeLinear", "DequantizeLinear")
_TABLE_REACH = 8  # beyond it the tables are flat and right, and the ripple ends at zero


class Arithmetic(Enum):
    EXACT = auto()  # float32; codes are clipped, but not rounded
    ROUNDED = auto()  # the range and the rounding of fp16 and of codes
    CHIP = auto()  # and errors as large as those of the activations' tables


class Run(NamedTuple):
    """Inputs and outputs are as a binary takes and gives them. Other quantized tensors have their real values."""

    values: dict[Tensor, Array]
    decisions: dict[Tensor, Array]  # the result of each op that jumps
    regret_db: float  # how near to a tie the worst forced decision was, as an SNR

    def outputs(self, graph: Graph) -> list[Array]:
        return [self.values[y] for y in graph.outputs]


def simulate(
    graph: Graph,
    feeds: Mapping[str, Array],
    arithmetic: Arithmetic,
    ends: Iterable[Tensor] | None = None,
    forced: Mapping[Tensor, Array] | None = None,
    see: Callable[[Tensor, Array], None] = lambda tensor, value: None,
    is_fp16: Callable[[Tensor], bool] = lambda tensor: tensor.dtype == FLOAT16,
) -> Run:
    """The values of `ends`, by default the outputs. Before the last stage, `is_fp16` has to say what is rounded.

    Ops that jump take their results from `forced`, so that two runs can be compared beyond a near tie.
    """
    wanted = dict.fromkeys(graph.outputs if ends is None else ends)
    rng, decisions, regrets = np.random.default_rng(0), dict[Tensor, Array](), [math.inf]
    rounds = arithmetic is not Arithmetic.EXACT

    def compute(y: Tensor, inputs: list[Array]) -> Array:
        if y.op == "Input":
            return y.encoding.dequantize(inputs[0].reshape(y.shape)) if y.encoding else evaluate(y, inputs)
        if rounds:
            inputs = [to_fp16(v) if x.is_constant and is_fp16(x) else v for x, v in zip(y.inputs, inputs)]
            if y.is_a(Trait.INDEXED):  # rounding may have taken a computed index out of range
                inputs[1] = inputs[1].clip(0, y.inputs[0].shape[y.params.get("axis", 0)] - 1)
            if step := _code_step(y, inputs):
                inputs[0] = _jittered(y, inputs[0], step, rng)
        value = OPS[y.op].run(inputs, y.params, FLOAT32) if y.encoding else evaluate(y, inputs)
        if is_decision(y):
            if forced and y in forced:
                regrets.append(regret_db(y, inputs, value, forced[y]))
                value = forced[y].astype(value.dtype).reshape(y.shape)
            decisions[y] = value
        elif arithmetic is Arithmetic.CHIP and y.op in _TABLE_ERRORS and is_fp16(y):
            operands = [value, inputs[0]]
            value = blockwise(lambda exact, x: exact + _table_error(y, x), operands, value.dtype, reuses_first=True)
        if y.is_a(Trait.RESHUFFLE):
            return value
        if y.encoding:
            return _as_codes(y, value, y.encoding, rng) if rounds else value.clip(*y.encoding.limits)
        return (
            to_fp16(value, in_place=y not in decisions and _is_new(value, inputs)) if rounds and is_fp16(y) else value
        )

    values = {y: y.value for y in wanted if y.is_constant}
    for y, value in trace(graph, feeds, list(wanted), compute=compute):
        see(y, value)
        if y in wanted:
            values[y] = as_port(y, value) if y.name is not None else value
    return Run(values, decisions, min(regrets))


def as_port(x: Tensor, value: Array) -> Array:
    """Real values as a binary holds them in an input or output."""
    with np.errstate(all="ignore"):
        return x.encoding.quantize(value) if x.encoding else value if x.is_float else value.astype(x.dtype, copy=False)


def _is_new(value: Array, inputs: list[Array]) -> bool:
    return not any(np.may_share_memory(value, each) for each in inputs)


def to_fp16(value: Array, in_place: bool = False) -> Array:
    """Rounded to the nearest fp16 value, but still in float32. Several times as fast as numpy's two casts."""
    return blockwise(_rounded, [value], FLOAT32, reuses_first=in_place)


def _rounded(value: Array) -> Array:
    clipped = np.asarray(value, np.float32).clip(-CHIP_MAX, CHIP_MAX)
    # Adding 1.5 * 2^13 times a number's power of two pushes all but 11 of its bits off the end.
    powers = np.maximum(clipped.view(np.int32) & 0x7F800000, _SMALLEST_NORMAL_BITS).view(np.float32)
    powers *= np.float32(1.5 * 2**13)
    clipped += powers
    clipped -= powers
    return clipped


_SMALLEST_NORMAL_BITS = np.float32(2.0**-14).view(np.int32)


def _code_step(y: Tensor, inputs: list[Array]) -> float:
    """The step of an op by which the model itself quantizes, else 0."""
    if y.op == "DynamicQuantizeLinear":
        return float(inputs[1].max())
    return float(y.params["encoding"].scale.max()) if y.op in ("FakeQuantize", "QuantizeLinear") else 0


def _as_codes(y: Tensor, value: Array, encoding: Encoding, rng: np.random.Generator) -> Array:
    return encoding.fake_quantize(_jittered(y, value, float(encoding.scale), rng))


def _jittered(y: Tensor, value: Array, step: float, rng: np.random.Generator) -> Array:
    """Two sound kernels round near ties differently. A value that lies on a code still rounds to it."""
    is_computed = y.before(*_ONLY_ROUND).op != "Input"  # else nothing but an exact tie is in doubt
    return value + (rng.random(value.shape, np.float32) - 0.5) * (step / (2 if is_computed else 100))


def _table_error(y: Tensor, x: Array) -> Array:
    """A ripple, since a table's error follows the input, and so does not average out as noise would."""
    size = _TABLE_ERRORS[y.op][y.inputs[0].is_a(Trait.PRODUCT)]
    ripple = np.cos(np.nan_to_num(x).clip(-_TABLE_REACH, _TABLE_REACH) * np.float32(25 * math.pi / 16))
    ripple *= size / 2
    return ripple
