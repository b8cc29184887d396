"""The overflow check: whether values overflow or underflow fp16, and which rescaling prevents that."""

import contextlib
import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from qnnconv.errors import Obstacle, QnnconvError, UnsupportedModel
from qnnconv.graph import Array, Graph, Tensor, Trait
from qnnconv.graph.cost import macs
from qnnconv.graph.interpret import evaluate, output_values, trace
from qnnconv.graph.ranges import WEIGHT_BLOCK, Bounds
from qnnconv.graph.rewrite import obstacle_at
from qnnconv.graph.simulation import to_fp16
from qnnconv.graph.types import BOOL, FP16_MAX, FP16_SMALLEST_NORMAL
from qnnconv.passes.canonicalize.extremes import MAX_DIVISOR, divisor_limits
from qnnconv.passes.canonicalize.masks import tests_for_infinity
from qnnconv.passes.fp16.rescaling import MAX_SCALED, UNDERFLOW_LIMIT, exponent_for, rescale
from qnnconv.samples.made_up import STYLES, made_up_inputs
from qnnconv.samples.samples import Samples
from qnnconv.samples.snr import snr_db

CLOSE_CALL = 2.0**15  # half of fp16's range; other inputs than those tried may well overflow
STANDS_FOR_INFINITY = 2.0**27  # a constant such as -1e9, which is only there to lose every comparison
UNHARMED_DB = 40.0  # an error of 1%
_MODEST_EXPONENT = 10  # a value of 1/16 that is divided by 2**10 is still a normal fp16 number
_FAINT_SHARE = 1e-3  # of a tensor's values; of normal ones with a spread of 0.05, as many are subnormal
_FAINT_SAMPLE = 2**13  # values that are looked at to find that share
_LEAST_BOUND = 2.0**-6  # bounds overshoot about a thousandfold, so a tensor with a lower one may underflow
CPU_CURE = "keep this part on the CPU, with -o FILE.onnx and --cpu-fallback"
_FINEST_STEP = 2.0**-24  # of fp16
_MACS_PER_WEIGHT = 100  # with fewer, running the model costs little more than reading its weights
# For these ops upper bounds can stand in for a run. Others, such as Div and Exp, also fail on values that are in range.
_BOUNDED = (
    Trait.SELECTS, Trait.AVERAGES, Trait.PRODUCT, Trait.NORM, Trait.CAST, "Input", "Constant", "Add", "Sub", "Mul",
    "Neg", "Abs", "Sign", "Gelu", "HardSwish", "Softmax", "Sigmoid", "Tanh", "Erf", "Sin", "Cos", "Atan",
    "DequantizeLinear",
)  # fmt: skip


class Scaling(NamedTuple):
    """What `rescale` needs. Its tensors are those of the graph that was checked."""

    peaks: Mapping[Tensor, float]
    exponents: Mapping[Tensor, int]
    wide_outputs: bool = False  # outputs beyond fp16 are given as whole numbers


class Run(NamedTuple):
    feeds: Mapping[str, Array]
    peaks: dict[Tensor, float]  # of what stands for infinity, only the other elements count
    beyond: dict[Tensor, float]  # the tensors that fp16 cannot hold, first to last, with their largest magnitudes
    faint: set[Tensor]  # those in which more than a few values are too small to have all their digits
    outputs: list[Array]


def example_run(graph: Graph, samples: Samples, may_skip: bool = True) -> Run | None:
    """None if bounds prove that there is no need for a run, or if no inputs could be made up."""
    feeds = samples.example(graph)
    if may_skip and _is_worth_bounding(graph) and stays_within_fp16(graph, feeds):
        return None
    try:
        return measure(graph, feeds)
    except IndexError as error:
        if samples.has_inputs:
            raise QnnconvError(f"the model cannot run on the inputs given: {error}") from None
        graph.notes.append("no inputs could be made up to check for fp16 overflow. Give real ones with --inputs")
        return None


def prevent_overflow(graph: Graph, samples: Samples, run: Run | None = None) -> list[Array]:
    """Rescale the tensors that leave fp16's range. Returns the exact outputs, if the graph had to be run.

    Raises UnsupportedModel if values leave fp16 in a way that shows in the outputs and that no rescaling prevents.
    """
    if (run := run or example_run(graph, samples)) is None:
        return []
    scaling = _find_scaling(graph, run, samples)
    if scaling.exponents or scaling.wide_outputs:
        rescale(graph, *scaling)
        graph.notes.append(f"{len(scaling.exponents)} tensors are scaled by powers of two to stay within fp16")
    if scaling.wide_outputs:
        graph.notes.append("outputs that go beyond 65504 are rounded to whole numbers")
    return run.outputs


def _is_worth_bounding(graph: Graph) -> bool:
    order = graph.order()
    weights = sum(x.size for x in order if x.is_constant and x.encoding is None)
    return weights < WEIGHT_BLOCK or sum(map(macs, order)) > _MACS_PER_WEIGHT * weights


def stays_within_fp16(graph: Graph, feeds: Mapping[str, Array]) -> bool:
    """Whether range analysis proves that nothing overflows for inputs no larger than these, and hints at no underflow.

    Bounds grow fast from layer to layer, so it succeeds where norms keep resetting them, and otherwise gives up early.
    """
    peaks = {x: peak(feeds[str(x.name)]) for x in graph.inputs}
    bounds = Bounds(given={x: (-size, size) for x, size in peaks.items()}, by_channel=True)
    floats = [y for y in graph.order() if y.is_float and not (y.inputs and is_quantized(y))]
    return all(map(_is_bounded, floats)) and all(_is_ordinary(y, bounds.magnitude(y)) for y in floats)


def _is_ordinary(y: Tensor, bound: float) -> bool:
    least = _LEAST_BOUND if y.inputs else 0 if _is_epsilon(y) else UNDERFLOW_LIMIT
    return bound == 0 or least <= bound <= FP16_MAX


def _is_bounded(y: Tensor) -> bool:
    source = y.inputs[0].before(Trait.RESHUFFLE, "CastIn") if y.op == "Cast" else y
    is_computed_integer = not (source.is_float or source.dtype == BOOL or source.op == "Input")
    return y.is_a(*_BOUNDED) and not is_computed_integer


def peak(value: Array) -> float:
    """The largest magnitude. NaNs do not count."""
    return max(float(np.fmax.reduce(value, None)), -float(np.fmin.reduce(value, None)), 0) if value.size else 0


def is_quantized(x: Tensor) -> bool:
    """Whether it is stored as codes, or only exists inside an op that gives codes."""
    only_quantized = bool(x.readers) and all(y.op == "FakeQuantize" for y in x.readers)
    return x.op == "FakeQuantize" or x.encoding is not None or only_quantized


def _find_scaling(graph: Graph, run: Run, samples: Samples) -> Scaling:
    if (scaling := scaling_for(graph, run)) is not None:
        if any(np.isinf(value).any() for value in run.outputs if value.dtype.kind == "f"):
            graph.notes.append("the HTP has no infinity, so outputs hold a number of magnitude 65504 or more for it")
        return scaling
    # Made-up inputs may be far from the real ones, so a model is only refused if it fails on those of every size.
    other_styles = () if samples.has_inputs else STYLES[1:]
    for style in other_styles:
        others = made_up_inputs(graph, style, 0, samples.spans(graph))
        if all(np.array_equal(run.feeds[name], others[name]) for name in others):
            break
        with contextlib.suppress(IndexError):
            if (scaling := scaling_for(graph, measure(graph, others))) is not None:
                doubt = _obstacle(graph, run)._replace(cure="Check real inputs with --inputs")
                graph.notes.append(f"on some made-up inputs, {doubt}")
                return scaling
    scaling = Scaling(run.peaks, _exponents(run, raising=False), wide_outputs=True)
    if all(map(_can_be_whole, run.outputs)) and _works(graph, run, scaling):
        return scaling
    raise UnsupportedModel([_obstacle(graph, run)])


def scaling_for(graph: Graph, run: Run) -> Scaling | None:
    """What makes this run come out right, which may be nothing. None if there is no such thing."""
    nothing = Scaling(run.peaks, {})
    close = any(
        (size > CLOSE_CALL and not x.is_constant) or (x.op == "Div" and run.peaks.get(x.inputs[1], 0) > MAX_DIVISOR)
        for x, size in run.peaks.items()
    )
    if not (run.beyond or close):
        return nothing
    if any(x.is_constant and FP16_MAX < size < math.inf and _may_be_output(x) for x, size in run.beyond.items()):
        return None  # a constant beyond fp16 can reach an output, even if these inputs do not select it
    shrunk, both = (Scaling(run.peaks, _exponents(run, raising)) for raising in (False, True))
    # Scaling a tensor up, or far down, could itself harm other inputs, so doing nothing is tried first.
    modest = close and max(shrunk.exponents.values(), default=0) <= _MODEST_EXPONENT
    choices = [shrunk, nothing, both] if modest else [nothing, shrunk, both]
    for at, scaling in enumerate(choices):
        if scaling not in choices[:at] and _works(graph, run, scaling):
            return scaling
    return None if run.beyond or _large_divisions(run) else nothing


def _large_divisions(run: Run) -> list[Tensor]:
    return [y for y in run.peaks if y.op == "Div" and run.peaks.get(y.inputs[1], 0) > divisor_limits(y.inputs[1])[1]]


def _exponents(run: Run, raising: bool) -> dict[Tensor, int]:
    return {x: e for x, size in run.peaks.items() if (e := exponent_for(size)) > 0 or (e < 0 and raising)}


def measure(graph: Graph, feeds: Mapping[str, Array]) -> Run:
    run, infinite = Run(feeds, {}, {}, set(), []), set[Tensor]()

    def watch(x: Tensor, value: Array) -> Array:
        if x in run.peaks or not is_fp16(x):
            return value
        copied = x.is_a(Trait.VIEW, "Tile") and x.inputs[0] in run.peaks and x.inputs[0] not in infinite
        size = run.peaks[x] = run.peaks[x.inputs[0]] if copied else peak(value)
        if size > FP16_MAX or (0 < size < UNDERFLOW_LIMIT and not _is_epsilon(x)):
            run.beyond[x] = size
        if x.inputs and _is_faint(value):
            run.faint.add(x)
        if size == math.inf or (size >= STANDS_FOR_INFINITY and (not x.inputs or infinite.intersection(x.inputs))):
            infinite.add(x)
            run.peaks[x] = peak(value[np.abs(value) < STANDS_FOR_INFINITY])
        return value

    return run._replace(outputs=output_values(graph, feeds, watch))


def _is_faint(value: Array) -> bool:
    sizes = np.abs(value.flat[:: value.size // _FAINT_SAMPLE | 1])
    return bool(np.count_nonzero((sizes > 0) & (sizes < FP16_SMALLEST_NORMAL)) > _FAINT_SHARE * np.count_nonzero(sizes))


def compute_within_range(y: Tensor, inputs: list[Array]) -> Array:
    """An op's result if fp16 had all the digits of float32, except below its normal range."""
    operands = [_within_range(value) if is_fp16(x) else value for x, value in zip(y.inputs, inputs)]
    return _compute(y, operands or inputs)


def _within_range(value: Array) -> Array:
    return np.where(np.abs(value) < FP16_SMALLEST_NORMAL, to_fp16(value), value.clip(-FP16_MAX, FP16_MAX))


def _compute(y: Tensor, inputs: list[Array]) -> Array:
    """The HTP multiplies by a divisor's reciprocal, which stops growing at one limit and is 0 beyond the other."""
    if y.op != "Div" or not is_fp16(y) or y.inputs[1].is_constant:
        return evaluate(y, inputs)
    (least, most), sizes = divisor_limits(y.inputs[1]), np.abs(inputs[1])
    return evaluate(y, [inputs[0], np.copysign(np.where(sizes > most, np.inf, sizes.clip(least)), inputs[1])])


def _works(graph: Graph, run: Run, scaling: Scaling) -> bool:
    """Runs a rescaled copy with fp16's range, and with its rounding only at the ends of it, where that does harm."""
    trial, clones = graph.copy()
    peaks = {clones[x]: size for x, size in scaling.peaks.items()}
    rescale(trial, peaks, {clones[x]: exponent for x, exponent in scaling.exponents.items()}, scaling.wide_outputs)

    def watch(x: Tensor, value: Array) -> Array:
        if not is_fp16(x) or x.op == "Concat":  # a copy is as exact as its parts
            return value
        if (size := peak(value)) > (MAX_SCALED / 4 if scaling.exponents else CLOSE_CALL):
            return value.clip(-FP16_MAX, FP16_MAX).astype(np.float16).astype(value.dtype)
        return np.rint(value / _FINEST_STEP) * _FINEST_STEP if size < UNDERFLOW_LIMIT * 4 else value

    try:
        found = {y: value for y, value in trace(trial, run.feeds, None, watch, _compute) if y.op == "CastOut"}
    except IndexError:
        return False
    return all(map(_agrees, run.outputs, (found[y] for y in trial.outputs)))


def _can_be_whole(output: Array) -> bool:
    """An output beyond fp16 is rounded to whole numbers, which may cost only a few of its values their digits."""
    if output.dtype.kind != "f" or peak(output) <= FP16_MAX:
        return True
    return bool((np.abs(output - np.rint(output)) <= 1e-3 * np.abs(output)).mean() >= 0.95)


def _agrees(want: Array, got: Array) -> bool:
    if want.dtype.kind != "f":
        return bool((want == got).mean() >= 0.99)  # rounding may tip a near tie
    return snr_db(want, got) >= UNHARMED_DB or bool(np.abs(want - got).max() < 5e-7)


def is_fp16(x: Tensor) -> bool:
    """Floats that only pass between whole numbers and the graph's inputs or outputs never become fp16."""
    if not x.is_float or x.name is not None or is_quantized(x):
        return False
    source = x.before(Trait.RESHUFFLE)
    if source.op == "Cast" and not source.inputs[0].is_float:
        return not _only_read_by(x, "CastOut", "Cast", Trait.COMPARISON)
    return not (source.op == "CastIn" and _only_read_by(x, "Cast", "FakeQuantize", "QuantizeLinear"))


def _only_read_by(x: Tensor, *ops: str | Trait) -> bool:
    return all(y.is_a(*ops) or (y.is_a(Trait.RESHUFFLE) and _only_read_by(y, *ops)) for y in x.readers)


def _may_be_output(x: Tensor, depth: int = 8) -> bool:
    kinds = (Trait.RESHUFFLE, "Select", "Concat", "Gather") if depth else ()
    copies = [y for y in x.readers if y.is_a(*kinds) and not (x.is_constant and _finds_infinities(y.inputs[0]))]
    return any(y.op == "CastOut" for y in x.readers) or any(_may_be_output(y, depth - 1) for y in copies)


def _finds_infinities(x: Tensor, depth: int = 6) -> bool:
    """Whether it is nan_to_num's test for the infinities that it replaces by the largest float."""
    if tests_for_infinity(x):
        return True
    return x.op in ("And", "Or", "Cast") and depth > 0 and any(_finds_infinities(each, depth - 1) for each in x.inputs)


def _is_epsilon(x: Tensor) -> bool:
    """Whether it is a constant that is no factor. If such a one underflows, only a negligible term is lost."""
    factor = any(y.is_a(Trait.PRODUCT, "Mul", "Div") and x in y.inputs[:2] for y in x.readers)
    return x.is_constant and not factor


def _obstacle(graph: Graph, run: Run) -> Obstacle:
    if not run.beyond:
        y = _large_divisions(run)[0]
        reason = (
            f"its divisor reaches {run.peaks[y.inputs[1]]:.3g}, too large in fp16, and rescaling does not cure that"
        )
        return obstacle_at(y, reason, f"Change the model, or {CPU_CURE}")
    large = [x for x, size in run.beyond.items() if size > FP16_MAX]
    computed = [x for x in large if run.peaks[x] > FP16_MAX]  # rather than those that only hold a mask
    x = (computed or large or list(run.beyond))[0]
    names = [name for name, tensor in graph.named.items() if tensor is x or tensor.successor is x]
    subject = ("its constant" if x.is_constant else "its result") + (f" {names[0]!r}" if names else "")
    if large:
        fault = f"reaches {run.beyond[x]:.3g}, which overflows fp16 (at most 65504)"
    else:
        fault = f"is at most {run.beyond[x]:.3g}, too small for fp16"
    may_be_mask = x.is_constant and large
    change = "If it marks masked places, use -inf or -1e4 in the model" if may_be_mask else "Change the model"
    cure = f"{change}, or {CPU_CURE}"
    blamed = x if x.inputs else next(iter(x.readers))
    return obstacle_at(blamed, f"{subject} {fault}, and rescaling does not cure that", cure)
