"""Bringing ops within rank 4. The HTP has rank 5 for only some ops and types, and nothing above. A scalar is [1]."""

import functools
import itertools
import math
from collections.abc import Callable

from qnnconv.graph import Kind, Shape, Tensor
from qnnconv.graph import functions as fn
from qnnconv.graph.rewrite import Root, Rule, Rules
from qnnconv.passes.canonicalize.movement import FAST_AT_RANK_5, fewest_axes

MAX_RANK = 4

rules = Rules()

Groups = list[list[int]]  # runs of neighbouring axes, each of which becomes one axis


def _above_max_rank(*roots: Root) -> Callable[[Rule], Rule]:
    """As `rules`, for a rule that has nothing to do at lower ranks."""
    return lambda rule: rules(*roots)(functools.wraps(rule)(lambda y: rule(y) if y.rank > MAX_RANK else None))


def _groups(shape: Shape, treatment: Callable[[int], object], rank: int = MAX_RANK) -> Groups:
    """Join axes of length 1, then neighbours that are treated alike, from the left and no more than `rank` needs."""
    groups = [[axis] for axis in range(len(shape))]

    def treatments(group: list[int]) -> set[object]:
        return {treatment(axis) for axis in group if shape[axis] != 1}

    while len(groups) > rank:
        pairs = [(treatments(left), treatments(right)) for left, right in itertools.pairwise(groups)]
        joinable = [(bool(a and b), at) for at, (a, b) in enumerate(pairs) if len(a | b) <= 1]
        if not joinable:
            break
        _, at = min(joinable)
        groups[at : at + 2] = [groups[at] + groups[at + 1]]
    return groups


def _joined(x: Tensor, groups: Groups) -> Tensor:
    return x.reshape([math.prod(x.shape[axis] for axis in group) for group in groups])


def _around(x: Tensor, axis: int) -> tuple[Groups, int]:
    """Groups that keep one axis on its own, and its place among them."""
    groups = _groups((*x.shape[:axis], 2, *x.shape[axis + 1 :]), lambda each: each == axis)
    return groups, next(at for at, group in enumerate(groups) if axis in group)


@_above_max_rank(Kind.ELEMENTWISE)
def join_elementwise_axes(y: Tensor) -> Tensor:
    """f(a, b) -> Reshape(f(Reshape(a), Reshape(b))), joining the axes that are broadcast alike."""
    inputs = list(y.inputs)

    def lacking(axis: int) -> tuple[bool, ...]:
        return tuple(x.shape[axis] == 1 for x in inputs)

    while len(groups := _groups(y.shape, lacking)) > MAX_RANK:
        # The operands take turns to be broadcast, so write out the shortest axis that some of them lack.
        lacked = [axis for axis in range(y.rank) if len({x.shape[axis] for x in inputs if x.size > 1}) > 1]
        shortest = min(lacked, key=y.shape.__getitem__)
        wanted = [size if axis == shortest else 1 for axis, size in enumerate(y.shape)]
        inputs = [fn.broadcast_to(x, wanted) if x.size > 1 else x for x in inputs]
    return y.with_inputs(*(_joined(x, groups) for x in inputs)).reshape(y.shape)


@rules("CastIn")
def widen_below_rank_5(y: Tensor) -> Tensor | None:
    """CastIn(x) -> Reshape(CastIn(Reshape(x))). The HTP casts no unsigned input at rank 5."""
    return join_rows(y) if y.inputs[0].dtype.kind == "u" and not y.is_float else None


@_above_max_rank(Kind.ROWWISE, "TopK")
def join_rows(y: Tensor) -> Tensor:
    """f(x) -> Reshape(f(Reshape(x))), joining the first axes."""
    x, *vectors = y.inputs
    return y.with_inputs(x.reshape((-1, *x.shape[1 - MAX_RANK :])), *vectors).reshape(y.shape)


@_above_max_rank("Concat", "CumSum", "ArgMax", "ArgMin", "GatherElements")
def join_beside_axis(y: Tensor) -> Tensor:
    """f(x, axis) -> Reshape(f(Reshape(x), axis)), joining the axes on either side."""
    groups, axis = _around(y, y.params["axis"])
    return y.with_inputs(*(_joined(x, groups) for x in y.inputs), axis=axis).reshape(y.shape)


@_above_max_rank("ReduceSum", "ReduceMean", "ReduceMax", "ReduceMin")
def join_reduced_axes(y: Tensor) -> Tensor:
    """Reduce(x) -> Reshape(Reduce(Reshape(x))), or two reductions if reduced and kept axes alternate."""
    x, axes = y.inputs[0], y.params["axes"]
    groups = _groups(x.shape, axes.__contains__)
    if len(groups) > MAX_RANK:
        return fn.reduce(y.op, fn.reduce(y.op, x, axes[-1:]), axes[:-1])
    reduced = [at for at, group in enumerate(groups) if any(axis in axes and x.shape[axis] > 1 for axis in group)]
    return fn.reduce(y.op, _joined(x, groups), reduced).reshape(y.shape)


@_above_max_rank("Slice", "Tile", "Pad")
def move_one_axis_at_a_time(y: Tensor) -> Tensor:
    """f(x) -> Reshape(f(Reshape(x))) for each axis that it changes."""
    x = y.inputs[0]
    key = {"Slice": "ranges", "Tile": "multiples", "Pad": "pad_amount"}[y.op]

    def unchanged(size: int) -> object:
        return {"Slice": (0, size, 1), "Tile": 1, "Pad": (0, 0)}[y.op]

    for axis, change in enumerate(y.params[key]):
        if change != unchanged(x.shape[axis]):
            before, after = x.shape[:axis], x.shape[axis + 1 :]
            inner = (math.prod(after[:-1]), after[-1]) if after else ()
            view = x.reshape((math.prod(before), x.shape[axis], *inner))
            changes = tuple(change if at == 1 else unchanged(size) for at, size in enumerate(view.shape))
            x = y.with_inputs(view, **{key: changes}).reshape((*before, y.shape[axis], *after))
    return x


@_above_max_rank("Transpose")
def join_transposed_axes(y: Tensor) -> Tensor | None:
    """Transpose(x) -> one of fewer axes, or a series of them at rank 4."""
    x, perm = fewest_axes(y.inputs[0], y.params["perm"])
    if x.rank <= MAX_RANK or (perm == FAST_AT_RANK_5 and x.is_float):
        return None if x.rank == y.rank else x.transpose(perm).reshape(y.shape)
    # Put the last misplaced axis right, as a swap of two blocks.
    moved = next(axis for place, axis in reversed(list(enumerate(perm))) if axis != place)
    place = perm.index(moved)
    blocks = (x.shape[:moved], x.shape[moved : moved + 1], x.shape[moved + 1 : place + 1], x.shape[place + 1 :])
    swapped = x.reshape([math.prod(block) for block in blocks]).transpose((0, 2, 1, 3))
    order = [axis for axis in range(x.rank) if axis != moved]
    order.insert(place, moved)
    rest = [order.index(axis) for axis in perm]
    return swapped.reshape([x.shape[axis] for axis in order]).transpose(rest).reshape(y.shape)


@rules("Gather")
def gather_by_a_list(y: Tensor) -> Tensor | None:
    """Gather(x, indices) -> Reshape(Gather(Reshape(x), flat indices)). Also for a scalar index."""
    x, indices = y.inputs
    if indices.rank and max(x.rank, y.rank) <= MAX_RANK:
        return None
    groups, axis = _around(x, y.params["axis"])
    return y.with_inputs(_joined(x, groups), indices.reshape((indices.size,)), axis=axis).reshape(y.shape)


@_above_max_rank("MatMul")
def join_batch_axes(y: Tensor) -> Tensor:
    """a @ b -> Reshape(Reshape(a) @ Reshape(b)), with at most two batch axes."""
    a, b = y.inputs
    if b.rank == 2:
        return y.with_inputs(a.reshape((-1, *a.shape[1 - MAX_RANK :])), b).reshape(y.shape)
    batch = y.shape[:-2]
    groups = _groups(batch, lambda axis: (a.shape[axis] == 1, b.shape[axis] == 1), MAX_RANK - 2)
    if len(groups) > MAX_RANK - 2:
        return y.with_inputs(*(fn.broadcast_to(x, (*batch, 1, 1)) for x in (a, b)))
    groups += [[y.rank - 2], [y.rank - 1]]
    return y.with_inputs(_joined(a, groups), _joined(b, groups)).reshape(y.shape)
