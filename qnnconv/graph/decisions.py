"""Ops that jump, such as ArgMax and comparisons. Rounding may tip a near tie either way, and both ways are right."""

import math

import numpy as np

from qnnconv.graph.ops import Trait
from qnnconv.graph.tensor import Tensor
from qnnconv.graph.types import Array

NEGLIGIBLE_PROBABILITY = 2.0**-6  # errors are held against at least this, so at 30 dB one of 0.0005 is none
_WORST_ERROR = 4  # the largest of many errors, in their standard deviations
_ROUNDING_SPREAD = 4.0  # in steps; at 30 dB a rounding op may then be wrong only within half a step of its jump
_KEEP_PROBABILITIES = (Trait.SELECTS, Trait.AVERAGES, Trait.CAST, "Mul", "Convert", "Quantize", "Dequantize")


def is_decision(y: Tensor) -> bool:
    """Whether it jumps with real values that are computed, and therefore carry a rounding error."""
    jumps = (y.is_a(Trait.JUMPS) and y.op != "Rem") or (y.op == "Cast" and not y.is_real)
    return jumps and any(x.is_real and x.op != "Digit" for x in y.inputs)


def is_probability(x: Tensor, depth: int = 12) -> bool:
    """Whether it holds results of Sigmoid or Softmax, or products of them."""
    if x.is_a("Sigmoid", "Softmax"):
        return True
    real = [each for each in x.inputs if each.is_real and not (each.is_constant and x.op != "Mul")]
    return bool(depth and real and x.is_a(*_KEEP_PROBABILITIES)) and all(is_probability(r, depth - 1) for r in real)


def regret_db(y: Tensor, inputs: list[Array], own: Array, made: Array) -> float:
    """The SNR at which an error in the op's inputs would explain that it gave `made`, where they give `own`."""
    made = made.reshape(own.shape)
    if not (differs := (made != own) & (own == own)).any():
        return math.inf
    if y.op == "Cast" and y.inputs[0].encoding and np.abs(made - own.astype(np.float64)).max() <= 1:
        return math.inf  # an exact run does not round codes, and so truncates what the chip has rounded
    x = np.nan_to_num(inputs[0].astype(np.float64), posinf=1e30, neginf=-1e30)
    if y.is_a(Trait.SEARCH):
        axis = y.params.get("axis", -1)
        if made.min() < 0 or made.max() >= x.shape[axis] or (np.diff(np.sort(made, axis), axis=axis) == 0).any():
            return 0
        regret = np.abs(np.take_along_axis(x, own, axis) - np.take_along_axis(x, made.astype(np.intp), axis))
        if not regret.any() and y.inputs[0].before(Trait.SELECTS, Trait.CAST).op == "Input" and _is_given_out(y):
            return 0  # values that come in equal stay equal, and then the first of them is the only right answer
        spread = _spread(x - np.median(x, axis, keepdims=True))
    elif y.is_a(Trait.COMPARISON, "Sign") or y.dtype.kind == "b":
        margins = np.broadcast_to(x - np.nan_to_num(inputs[1]) if len(inputs) > 1 else x, own.shape)
        regret, spread = np.abs(margins) * differs, _spread(margins)
    else:
        jumps_at_halves = 0.5 * (y.op == "Round")
        nearest_jump = np.abs(x - jumps_at_halves - np.rint(x - jumps_at_halves))
        regret, spread = (nearest_jump + np.abs(made - own.astype(np.float64)) - 1) * differs, _ROUNDING_SPREAD
    if any(map(is_probability, y.inputs)):
        spread = max(spread, NEGLIGIBLE_PROBABILITY)
    regret = np.nan_to_num(regret)
    error = max(math.sqrt(np.square(regret).mean()), regret.max() / _WORST_ERROR)
    return 20 * math.log10(max(spread, 1e-30) / error) if error else math.inf


def _is_given_out(places: Tensor) -> bool:
    """Whether they reach an output as numbers. Where they only pick out the equal values, their order does not show."""
    pending, seen = [places], {places}
    while pending:
        for y in set(pending.pop().readers) - seen:
            if y.op == "CastOut":
                return True
            seen.add(y)
            pending += [] if y.is_a(Trait.INDEXED) else [y]
    return False


def _spread(margins: Array) -> float:
    """Their root mean square, without those that stand for a mask."""
    sizes = np.abs(margins)
    usual = sizes[sizes < 1e29]
    return math.sqrt(np.square(usual).mean()) if usual.size else 0
