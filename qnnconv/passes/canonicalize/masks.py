"""Canonicalizing attention masks to what the HTP needs: Softmax(scores + mask), with one small, finite mask.

Nothing else stands between the score product, the Softmax and the product with the values, as that would stop the HTP
from fusing the three. What float32 does with a row that is masked from end to end is done by factors with one value
a row: on the queries, to make the row uniform, and on the attention's result, to make it zero.
"""

import math

import numpy as np

from qnnconv.graph import Graph, Kind, Tensor, Trait
from qnnconv.graph import functions as fn
from qnnconv.graph.broadcasts import narrowed, reshaped
from qnnconv.graph.rewrite import Rules, rewrite
from qnnconv.graph.types import BOOL, FLOAT32, FP16_MAX
from qnnconv.passes.canonicalize import mask_cases
from qnnconv.passes.canonicalize.mask_cases import (
    ABSORBING,
    LOWEST,
    Case,
    Cases,
    Doubt,
    filled,
    is_mild,
    opposite,
    total,
)

MASKED = -1e4  # what a masked score has added. Scores that differ by this much have no digits left in fp16.
_FLOOR = -30000.0  # for masks that are inputs; two of them can be added in fp16

_FAR = 64  # how much deeper an absorbing level is put than the others, which a factor above 1 may take further down
_STEEPEST = 2.0**12  # twice this factor takes the smallest fp16 number to 1

guards = Rules()


def tame_masks(graph: Graph) -> None:
    """Softmax(scores masked in any way) -> Softmax(scores + mask). The other canonical forms must come first."""
    order = graph.order()
    softmaxes = [x for x in order if x.op == "Softmax"]
    if not softmaxes:
        return
    region = _leading_to(softmaxes)
    known: dict[Tensor, Cases] = {}
    doubts: dict[Tensor, Doubt] = {}
    mild = _mild_masks(region)
    given = {x for softmax in softmaxes for x in _added_inputs(softmax.inputs[0])}
    # The HTP cannot tell -inf from -3.4e38 in an input. It is taken for -inf if the model tests for that or for NaN.
    tests = [y for y in softmaxes if _nan_tests(y)] + [y for y in order if tests_for_infinity(y)]
    tested = {x for y in tests for x in _added_inputs(y.inputs[0], added=True)}
    for tensor in order:
        masked = any(x in known for x in tensor.inputs)
        doubt = max((doubts.get(x, Doubt.NONE) for x in tensor.inputs), default=Doubt.NONE)
        # Flags that are fractions still add up to the right values, but not through an op that is not linear.
        bends = doubt is Doubt.ANYTHING and tensor.is_a(Trait.COMPARISON, "Cast", "Max", "Min", "Clip", "ReduceMax")
        if bends and all(abs(case.level) <= FP16_MAX for x in tensor.inputs for case in known.get(x, ())):
            continue
        with graph.at(tensor.origin):
            if tensor.op == "Softmax" and masked:
                _rewrite_softmax(tensor, known[tensor.inputs[0]], doubt)
            elif tensor.op == "Add" and tensor in region and _is_zero(tensor.inputs[1]):  # a mask that hides nothing
                graph.replace(tensor, fn.broadcast_to(tensor.inputs[0], tensor.shape))
            elif tensor in given:
                known[tensor] = _of_input(tensor, -math.inf if tensor in tested else LOWEST)
            elif tensor.dtype == BOOL and tensor.is_a(Trait.COMPARISON, "Cast") and tensor.inputs[0] in known:
                bound = 0 if tensor.op == "Cast" else tensor.inputs[1].scalar
                if bound is not None and not (tensor.inputs[0] in given and abs(bound) <= FP16_MAX):
                    graph.replace(tensor, mask_cases.compared(tensor, known[tensor.inputs[0]], bound))
            elif (masked or tensor in region) and tensor.is_float and tensor.op != "Input":
                cases = mask_cases.of_constant(tensor) if tensor.is_constant else mask_cases.follow(tensor, known)
                if cases:
                    known[tensor], doubts[tensor] = cases, max(doubt, mask_cases.doubt_of(tensor, known))
                elif tensor in mild:
                    known[tensor] = mask_cases.plain(tensor)
    rewrite(graph, guards)


def _leading_to(softmaxes: list[Tensor]) -> set[Tensor]:
    """The tensors from which a mask could reach a Softmax."""
    found, stack = set[Tensor](), [softmax.inputs[0] for softmax in softmaxes]
    while stack:
        if (x := stack.pop()) not in found:
            found.add(x)
            if x.is_a(Kind.ELEMENTWISE, Kind.MOVEMENT, Kind.REDUCTION, Trait.INDEXED):
                stack.extend(x.inputs)
    return found


def _mild_masks(region: set[Tensor]) -> set[Tensor]:
    """None of them needs any care if all are constants that leave something of each row, as Swin's do."""
    found = {x for x in region if x.is_float and is_mild(x)}
    return found if any(not x.is_constant or x.value.max(-1).min() <= -mask_cases.MILD for x in found) else set()


def _added_inputs(scores: Tensor, added: bool = False, depth: int = 12) -> list[Tensor]:
    """The float inputs of the graph that are added to the scores, and so may be masks."""
    if scores.op == "CastIn":
        return [scores] if added else []
    if not depth or not scores.is_a(Trait.RESHUFFLE, "Add", "Max", "Select", "Concat", "Pad", "ReduceMax"):
        return []
    step = 1 if scores.is_a(Trait.RESHUFFLE) else 2
    operands = [x for x in scores.inputs if x.is_float and depth >= step]
    return [found for x in operands for found in _added_inputs(x, added or scores.op == "Add", depth - step)]


def _of_input(x: Tensor, level: float) -> Cases:
    within = (x >= -FP16_MAX).cast(FLOAT32)  # in older SDKs, Less is false for what is beyond
    return {Case(0, (x.apply("Max", _FLOOR),)): within, Case(level): 1 - within}


def _is_given(term: Tensor) -> bool:
    """Whether it is a mask that came as an input, as `_of_input` leaves it."""
    term = term.before(Trait.RESHUFFLE)
    return term.op == "Max" and term.inputs[1].scalar == _FLOOR


def _is_zero(x: Tensor) -> bool:
    return x.is_constant and not x.value.any()


def tests_for_infinity(y: Tensor) -> bool:
    return y.op == "Equal" and math.isinf(y.inputs[1].scalar or 0)


def _nan_tests(p: Tensor) -> list[Tensor]:
    return [y for y in p.readers if y.op == "IsNan" or (y.op in ("Equal", "NotEqual") and y.inputs == (p, p))]


def _rewrite_softmax(softmax: Tensor, cases: Cases, doubt: Doubt) -> None:
    graph = softmax.graph
    terms = list(dict.fromkeys(term for case in cases for term in case.terms))
    levels = sorted({case.level for case in cases}, reverse=True)
    if not terms or levels[0] == math.inf:
        return
    # Only the elements at a row's highest level count. Depth is how far down an element's level is.
    depths, unit = _depths(levels, doubt)
    ranked = [(depths[levels.index(case.level)], flags) for case, flags in cases.items() if case.level != levels[0]]
    depth = total([flags * rank if rank != 1 else flags for rank, flags in ranked] or [filled(softmax, 0)])
    least = _least_depth(depth, [flags for case, flags in cases.items() if case.level == levels[0]])
    hidden = depth if least.scalar == 0 else depth - least
    if doubt is Doubt.ANYTHING or (doubt and unit < -MASKED):
        hidden = _steeper(hidden, unit / -MASKED)
    hidden = hidden.apply("Min", 1) if len(levels) > 2 or doubt else hidden

    kept = {term: _kept(term, cases, dict(zip(levels, depths)), least, doubt) for term in terms}
    scores = max(terms, key=lambda x: (not (x.is_constant or is_mild(x)), not _is_given(x), _is_product(x), x.size))
    parts = [] if hidden.scalar == 0 else [hidden * MASKED]
    if mild := [term for term in terms if is_mild(term) and term is not scores and kept[term] is kept[scores]]:
        offsets = _from_row_top(total(mild), hidden)
        parts.append(offsets if kept[scores].scalar == 1 else offsets * kept[scores])
    for term in (term for term in terms if term not in mild):
        value = _from_row_top(term, hidden) if _is_given(term) else term
        value = value if kept[term].scalar == 1 else scale_rows(value, kept[term])
        parts.insert(len(parts) if term is scores else 0, value)
    added = parts[-1] + total(parts[:-1]) if len(parts) > 1 else parts[0]

    undefined = least >= depths[-1] if levels[-1] == -math.inf else filled(softmax, 0).cast(BOOL)
    for test in _nan_tests(softmax):
        graph.replace(test, fn.broadcast_to(~undefined if test.op == "Equal" else undefined, test.shape))
    if len(levels) == 2:
        _drop_second_masking(softmax, depth, least)
    if (new := softmax.with_inputs(fn.broadcast_to(added, softmax.shape))) is not softmax:
        graph.replace(softmax, new)
        graph.rewrites["tame_masks"] += 1


def _depths(levels: list[float], doubt: Doubt) -> tuple[list[float], float]:
    """Each level's depth, and the fall in score that a depth of 1 stands for.

    For flags of 0 and 1 the levels' order is enough. Other flags are factors, so depths are in proportion to levels.
    """
    near = [levels[0] - level for level in levels if abs(level) < ABSORBING]
    unit = levels[0] - levels[1] if len(levels) > 1 else -MASKED
    if not doubt or len(near) < 2 or abs(levels[0]) >= ABSORBING:
        return list(range(len(levels))), unit
    far = _FAR * 2.0 ** math.ceil(math.log2(near[-1] / unit))
    return [*(gap / unit for gap in near), *(far * at for at in range(1, 1 + len(levels) - len(near)))], unit


def _steeper(x: Tensor, factor: float) -> Tensor:
    """x * factor, for results up to 1."""
    if factor > _STEEPEST:
        x, factor = (x * _STEEPEST).apply("Min", 1), min(factor / _STEEPEST, _STEEPEST)
    return x * factor


def _drop_second_masking(softmax: Tensor, masked: Tensor, dead: Tensor) -> None:
    """Zeroing the masked weights once more only changes the rows that are masked throughout."""
    for y in list(softmax.readers):
        match y.inputs if y.op == "Select" and y.shape == softmax.shape else ():
            case [condition, filler, p] if p is softmax and filler.scalar == 0:
                zeroed = narrowed(condition).cast(FLOAT32)
            case [condition, p, filler] if p is softmax and filler.scalar == 0:
                zeroed = opposite(narrowed(condition).cast(FLOAT32))
            case _:
                continue
        if zeroed is masked:
            softmax.graph.replace(y, softmax if dead.scalar == 0 else softmax * opposite(dead))


def _least_depth(depth: Tensor, highest: list[Tensor]) -> Tensor:
    if not depth.is_constant and total(map(_certain, highest)).value.max(-1).min() > 0:
        return filled(depth, 0)
    return narrowed(least) if (least := fn.reduce("ReduceMin", depth, [-1])).is_constant else least


def _certain(flags: Tensor, depth: int = 8) -> Tensor:
    """A constant that is 1 only where the flags are 1 whatever the inputs."""
    if flags.is_constant:
        return flags
    combines = flags.op in ("Add", "Mul") and flags.inputs[1].scalar is None  # a scalar could be part of 1 - flags
    from_bools = flags.op == "Cast" and flags.inputs[0].dtype == BOOL
    if depth and (combines or from_bools or flags.is_a(Trait.RESHUFFLE, "Concat", "And", "Or")):
        return flags.with_inputs(*(_certain(x, depth - 1) for x in flags.inputs))
    return fn.full(flags, flags.shape, 0)


def _kept(term: Tensor, cases: Cases, depths: dict[float, float], least: Tensor, doubt: Doubt) -> Tensor:
    """Flags for where a term counts: one a row, unless it counts for only some elements of a level."""
    levels = [level for level in depths if level > -math.inf]
    counts = [{term in case.terms for case in cases if case.level == level} for level in levels]
    lost = [level for level, each in zip(levels, counts) if False in each]
    if not lost:
        return filled(term, 1)
    if any(len(each) > 1 for each in counts) or (doubt is Doubt.ANYTHING and abs(lost[0]) < ABSORBING):
        return total(flags for case, flags in cases.items() if term in case.terms)
    if lost != levels[-len(lost) :] or lost == levels:
        kept = opposite(total(least.apply("Equal", depths[level]).cast(FLOAT32) for level in lost))
    elif len(depths) > 2:
        kept = (least < (depths[lost[0]] + depths[levels[-len(lost) - 1]]) / 2).cast(FLOAT32)
    elif doubt is Doubt.ANYTHING:  # scores count as long as what is added to their row does not absorb them
        kept = (least.apply("Abs") <= float(np.float16(ABSORBING / abs(lost[0])))).cast(FLOAT32)
    else:
        kept = opposite((least * least).apply("Min", 1) if doubt else least)
    return narrowed(kept) if kept.is_constant else kept


def _from_row_top(mask: Tensor, hidden: Tensor) -> Tensor:
    """The mask less each row's maximum. Adding -1e4 to a whole row would round its scores away in fp16."""
    visible = mask if hidden.scalar == 0 else mask + hidden * _FLOOR
    return fn.clip(mask - fn.reduce("ReduceMax", visible, [-1]), MASKED, 0)


def _is_product(x: Tensor) -> bool:
    while x.is_a(Trait.RESHUFFLE) or (x.op == "Mul" and x.inputs[1].is_constant):
        x = x.inputs[0]
    return x.op == "MatMul"


def scale_rows(x: Tensor, factor: Tensor) -> Tensor:
    """x * factor. A factor with one value a row goes to the left side of the product that made `x`."""
    if factor.shape[-1] == 1 and _is_product(x):
        match x:
            case Tensor("MatMul", [rows, columns]):
                return x.with_inputs(rows * factor, columns)
            case Tensor("Mul", [unscaled, scale]):
                return scale_rows(unscaled, factor) * scale
            case Tensor("Reshape", [before]) if before.shape[-1] == x.shape[-1]:
                return scale_rows(before, reshaped(factor, x.shape, before.shape)).reshape(x.shape)
    return x * factor


def _from_softmax(p: Tensor) -> bool:
    return p.before("Reshape").op == "Softmax"


@guards("IsNan")
def drop_test_of_unmasked_softmax(test: Tensor) -> Tensor | None:
    """IsNan(Softmax(x)) -> false. Its mask is finite by now."""
    return fn.full(test, test.shape, False) if _from_softmax(test.inputs[0]) else None


@guards("Equal")
def drop_test_for_infinite_weights(test: Tensor) -> Tensor | None:
    """Equal(Softmax(x), ±inf) -> false. PyTorch exports nan_to_num with this test."""
    p = test.inputs[0]
    while p.op == "Mul" and p.inputs[1].shape[-1] == 1 and p.inputs[1].op in ("Sub", "Cast"):
        p = p.inputs[0]
    return fn.full(test, test.shape, False) if _from_softmax(p) and tests_for_infinity(test) else None


@guards("And")
def drop_and_with_false(y: Tensor) -> Tensor | None:
    """x & false -> false."""
    return fn.full(y, y.shape, False) if any(map(_is_zero, y.inputs)) else None


@guards("Select")
def drop_select_that_is_decided(select: Tensor) -> Tensor | None:
    """Select(true, a, b) -> a, and Select(false, a, b) -> b."""
    condition, chosen, otherwise = select.inputs
    always = narrowed(condition).scalar if condition.is_constant else None
    return None if always is None else fn.broadcast_to(chosen if always else otherwise, select.shape)


@guards("Select")
def zero_rows_by_a_factor(select: Tensor) -> Tensor | None:
    """Select(rows, 0, Softmax(x)) -> Softmax(x) * (1 - rows), for a condition with one value a row."""
    condition, chosen, otherwise = select.inputs
    for p, filler, zeroes in ((otherwise, chosen, True), (chosen, otherwise, False)):
        fills_with_zero = _from_softmax(p) and p.shape == select.shape and _is_zero(filler)
        if fills_with_zero and (rows := narrowed(condition)).shape[-1] == 1:
            return p * (opposite(rows.cast(FLOAT32)) if zeroes else rows.cast(FLOAT32))
    return None


@guards("MatMul", "Reshape")
def zero_rows_after_the_product(y: Tensor) -> Tensor | None:
    """MatMul(Softmax(x) * rows, v) -> MatMul(Softmax(x), v) * rows, so that the HTP can fuse the attention."""
    match y.inputs[0]:
        case Tensor("Mul", [p, factor]) if _from_softmax(p) and factor.shape[-1] == 1 and p.shape == y.inputs[0].shape:
            if y.op == "MatMul":
                return y.with_inputs(p, y.inputs[1]) * factor
            if y.shape[-1:] == p.shape[-1:]:
                return p.reshape(y.shape) * reshaped(factor, p.shape, y.shape)
    return None
