"""The check that every conversion gets: whether values leave fp16's range, and whether that can be cured."""

import contextlib
import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from qnnconv.errors import Obstacle, QnnconvError, UnsupportedModel
from qnnconv.graph import Array, Graph, Tensor
from qnnconv.graph.interpret import output_values
from qnnconv.graph.rewrite import obstacle_at
from qnnconv.graph.types import FP16_MAX
from qnnconv.passes.canonicalize.extremes import MAX_DIVISOR
from qnnconv.passes.canonicalize.mask_cases import COMPARISONS, RESHUFFLES
from qnnconv.passes.fp16.bounds import is_quantized, peak, stays_within_fp16, worth_bounding
from qnnconv.passes.fp16.rescaling import MAX_HELD, PRODUCTS, UNDERFLOW_LIMIT, exponent_for, rescale
from qnnconv.samples.made_up import STYLES, made_up_inputs
from qnnconv.samples.samples import Samples
from qnnconv.samples.snr import snr_db

CLOSE_CALL = 2.0**15  # other inputs than those tried may well overflow
STANDS_FOR_INFINITY = 2.0**27  # a constant such as -1e9, which is only there to lose every comparison
UNHARMED_DB = 40.0
_MODEST_EXPONENT = 10
_FINEST_STEP = 2.0**-24  # of fp16


class Findings(NamedTuple):
    """What `rescale` needs. Its tensors are those of the graph that was checked."""

    peaks: Mapping[Tensor, float]
    exponents: Mapping[Tensor, int]
    wide_outputs: bool = False  # outputs beyond fp16 are given as whole numbers


class _Run(NamedTuple):
    feeds: Mapping[str, Array]
    peaks: dict[Tensor, float]  # of what stands for infinity, only the other elements count
    beyond: dict[Tensor, float]  # the tensors that fp16 cannot hold, first to last, with their largest magnitudes
    outputs: list[Array]


def prevent_overflow(graph: Graph, samples: Samples) -> list[Array]:
    """Rescale the tensors that leave fp16's range. Returns the exact outputs, if the graph had to be run.

    Raises UnsupportedModel if values leave fp16 in a way that shows in the outputs and that no rescaling cures.
    """
    feeds = samples.example(graph)
    if worth_bounding(graph) and stays_within_fp16(graph, feeds):
        return []
    try:
        run = _measure(graph, feeds)
    except IndexError as error:
        if samples.has_inputs:
            raise QnnconvError(f"the model cannot run on the inputs given: {error}") from None
        graph.notes.append("no inputs could be made up to check for fp16 overflow. Give real ones with --inputs")
        return []
    findings = _find_scaling(graph, run, samples)
    if findings.exponents or findings.wide_outputs:
        rescale(graph, *findings)
        graph.notes.append(f"{len(findings.exponents)} tensors are scaled by powers of two to stay within fp16")
    if findings.wide_outputs:
        graph.notes.append("outputs that go beyond 65504 are rounded to whole numbers")
    return run.outputs


def _find_scaling(graph: Graph, run: _Run, samples: Samples) -> Findings:
    if (findings := _scaling_for(graph, run)) is not None:
        if any(np.isinf(value).any() for value in run.outputs if value.dtype.kind == "f"):
            graph.notes.append("the HTP has no infinity, so outputs hold a number of magnitude 65504 or more for it")
        return findings
    # Made-up inputs may be far from the real ones, so they only condemn a model if those of every size do.
    for style in () if samples.has_inputs else STYLES[1:]:
        others = made_up_inputs(graph, style)
        if all(np.array_equal(run.feeds[name], others[name]) for name in others):
            break
        with contextlib.suppress(IndexError):
            if (findings := _scaling_for(graph, _measure(graph, others))) is not None:
                doubt = _obstacle(graph, run)._replace(cure="Check real inputs with --inputs")
                graph.notes.append(f"on some made-up inputs, {doubt}")
                return findings
    findings = Findings(run.peaks, _exponents(run, raising=False), wide_outputs=True)
    if all(map(_can_be_whole, run.outputs)) and _works(graph, run, findings):
        return findings
    raise UnsupportedModel([_obstacle(graph, run)])


def _scaling_for(graph: Graph, run: _Run) -> Findings | None:
    """What makes this run come out right, which may be nothing. None if there is no such thing."""
    nothing = Findings(run.peaks, {})
    close = any(
        (size > CLOSE_CALL and not x.is_constant) or (x.op == "Div" and run.peaks.get(x.inputs[1], 0) > MAX_DIVISOR)
        for x, size in run.peaks.items()
    )
    if not (run.beyond or close):
        return nothing
    if any(x.is_constant and FP16_MAX < size < math.inf and _may_be_output(x) for x, size in run.beyond.items()):
        return None  # whether or not these inputs chose it
    lowered, both = (Findings(run.peaks, _exponents(run, raising)) for raising in (False, True))
    # Raising a tensor, or lowering it far, could itself harm other inputs, so doing nothing is tried first.
    modest = close and max(lowered.exponents.values(), default=0) <= _MODEST_EXPONENT
    plans = [lowered, nothing, both] if modest else [nothing, lowered, both]
    working = (plan for at, plan in enumerate(plans) if plan not in plans[:at] and _works(graph, run, plan))
    return next(working, None if run.beyond else nothing)


def _exponents(run: _Run, raising: bool) -> dict[Tensor, int]:
    return {x: e for x, size in run.peaks.items() if (e := exponent_for(size)) > 0 or (e < 0 and raising)}


def _works(graph: Graph, run: _Run, plan: Findings) -> bool:
    trial, twins = graph.copy()
    peaks, exponents = {twins[x]: size for x, size in plan.peaks.items()}, plan.exponents.items()
    rescale(trial, peaks, {twins[x]: exponent for x, exponent in exponents}, plan.wide_outputs)
    return _is_unharmed(trial, run.feeds, run.outputs)


def _measure(graph: Graph, feeds: Mapping[str, Array]) -> _Run:
    run, infinite = _Run(feeds, {}, {}, []), set[Tensor]()

    def watch(x: Tensor, value: Array) -> Array:
        if x in run.peaks or not _is_fp16(x):
            return value
        copied = x.op in ("Reshape", "Transpose", "Tile") and x.inputs[0] in run.peaks and x.inputs[0] not in infinite
        size = run.peaks[x] = run.peaks[x.inputs[0]] if copied else peak(value)
        if size > FP16_MAX or (0 < size < UNDERFLOW_LIMIT and not _is_epsilon(x)):
            run.beyond[x] = size
        if size == math.inf or (size >= STANDS_FOR_INFINITY and (not x.inputs or infinite.intersection(x.inputs))):
            infinite.add(x)
            run.peaks[x] = peak(value[np.abs(value) < STANDS_FOR_INFINITY])
        return value

    return run._replace(outputs=output_values(graph, feeds, watch))


def _is_unharmed(graph: Graph, feeds: Mapping[str, Array], expected: list[Array]) -> bool:
    """Runs with fp16's range, and with its rounding only where values are large, as that is where it bites."""

    def watch(x: Tensor, value: Array) -> Array:
        if not _is_fp16(x):
            return value
        if (size := peak(value)) > MAX_HELD / 4:
            return value.clip(-FP16_MAX, FP16_MAX).astype(np.float16).astype(value.dtype)
        return np.rint(value / _FINEST_STEP) * _FINEST_STEP if size < UNDERFLOW_LIMIT * 4 else value

    try:
        found = output_values(graph, feeds, watch)
    except IndexError:
        return False
    return all(map(_agrees, expected, found))


def _can_be_whole(output: Array) -> bool:
    """An output beyond fp16 is rounded to whole numbers, which may cost only a few of its values their digits."""
    if output.dtype.kind != "f" or peak(output) <= FP16_MAX:
        return True
    return bool((np.abs(output - np.rint(output)) <= 1e-3 * np.abs(output)).mean() >= 0.95)


def _agrees(want: Array, got: Array) -> bool:
    if want.dtype.kind != "f":
        return bool((want == got).mean() >= 0.99)  # rounding may tip a near tie
    return snr_db(want, got) >= UNHARMED_DB or bool(np.abs(want - got).max() < 5e-7)


def _is_fp16(x: Tensor) -> bool:
    """Floats that only pass between whole numbers and the graph's edge are lowered without loss."""
    if not x.is_float or x.name is not None or is_quantized(x):
        return False
    source = x
    while source.op in RESHUFFLES:
        source = source.inputs[0]
    if source.op == "Cast" and not source.inputs[0].is_float:
        return not _only_read_by(x, ("CastOut", "Cast", *COMPARISONS))
    return not (source.op == "CastIn" and _only_read_by(x, ("Cast", "FakeQuantize", "QuantizeLinear")))


def _only_read_by(x: Tensor, ops: tuple[str, ...]) -> bool:
    return all(y.op in ops or (y.op in RESHUFFLES and _only_read_by(y, ops)) for y in x.readers)


def _may_be_output(x: Tensor, depth: int = 8) -> bool:
    kinds = (*RESHUFFLES, "Select", "Concat", "Gather") if depth else ()
    copies = [y for y in x.readers if y.op in kinds and not (x.is_constant and _finds_infinities(y.inputs[0]))]
    return any(y.op == "CastOut" for y in x.readers) or any(_may_be_output(y, depth - 1) for y in copies)


def _finds_infinities(x: Tensor, depth: int = 6) -> bool:
    """As nan_to_num does, to replace them by the largest float."""
    if x.op == "Equal" and math.isinf(x.inputs[1].scalar or 0):
        return True
    return x.op in ("And", "Or", "Cast") and depth > 0 and any(_finds_infinities(each, depth - 1) for each in x.inputs)


def _is_epsilon(x: Tensor) -> bool:
    """A constant that is no factor. If it is faint, so is what it adds."""
    factor = any(y.op in PRODUCTS | {"Div"} and x in y.inputs[:2] for y in x.readers)
    return x.is_constant and not factor


def _obstacle(graph: Graph, run: _Run) -> Obstacle:
    large = [x for x, size in run.beyond.items() if size > FP16_MAX]
    x = ([x for x in large if run.peaks[x] > FP16_MAX] or large or list(run.beyond))[0]  # masks come last
    size, named = run.beyond[x], x if x.inputs else next(iter(x.readers))
    names = [name for name, tensor in graph.named.items() if tensor is x or tensor.successor is x]
    subject = ("its constant" if x.is_constant else "its result") + "".join(f" {name!r}" for name in names[:1])
    if not large:
        reason = f"{subject} is at most {size:.3g}, too small for fp16, and rescaling does not cure that"
    else:
        reason = f"{subject} reaches {size:.3g}, which overflows fp16 (at most 65504), and rescaling does not cure that"
    change = (
        "If it marks masked places, use -inf or -1e4 in the model" if x.is_constant and large else "Change the model"
    )
    return obstacle_at(named, reason, f"{change}, or keep this part on the CPU with --cpu-nodes")
