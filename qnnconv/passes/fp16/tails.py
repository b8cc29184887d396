"""Small values that count: Sigmoid's tail, which the HTP gives in steps of 1/2048, and what is added to 1."""

import numpy as np

from qnnconv.graph import Graph, Kind, Tensor, Trait
from qnnconv.graph.cost import macs
from qnnconv.graph.rewrite import Rules

RARE = -3.0  # a mean logit below this makes most scores less than 0.05, where a step of the table is 1%
CHEAP_SHARE = 0.001  # of all the values that a graph's products write
_OVERHEAD = 2**10  # values; an op on fewer takes about as long
_REACH = 8  # ops that are followed from a Sigmoid, either way
_SCORE_OPS = (Kind.MOVEMENT, Trait.SELECTS, Trait.AVERAGES, Trait.CAST, Trait.INDEXED, "Sqrt", "Pow")
_WEIGHT_OPS = (Kind.MOVEMENT, Trait.SELECTS, Trait.AVERAGES, Trait.INDEXED, "Mul", "ReduceSum")

rules = Rules()


@rules("Div")
def recognise_sigmoid(y: Tensor) -> Tensor | None:
    """Exp(x) / (1 + Exp(x)) -> FineSigmoid(x), in which no Exp overflows."""
    match y.inputs:
        case [top, Tensor("Add", [Tensor("Exp", [x]) as power, one])] if top is power and one.scalar == 1:
            return x.apply("FineSigmoid") if x.shape == y.shape else None
    return None


@rules("Log")
def recognise_log1p(y: Tensor) -> Tensor | None:
    """Log(x + 1) -> Log1p(x). In fp16 the sum keeps nothing of an x below 0.0005."""
    match y.inputs[0]:
        case Tensor("Add", [x, one]) if one.scalar == 1 and x.shape == y.shape:
            return x.apply("Log1p")
    return None


def keep_sigmoid_tails(graph: Graph) -> None:
    """Sigmoid(x) -> FineSigmoid(x), for the weights of an average, and for scores that are low or cheap to refine."""
    order = graph.order()
    cheap = CHEAP_SHARE * sum(y.size for y in order if macs(y)) - _OVERHEAD
    for y in (y for y in order if y.op == "Sigmoid"):
        if _divides(y) or (_is_score(y) and (y.size <= cheap or _is_rare(y.inputs[0]))):
            with graph.at(y.origin):
                graph.replace(y, y.inputs[0].apply("FineSigmoid"))
            graph.rewrites["keep_sigmoid_tail"] += 1


def _is_score(x: Tensor, reach: int = _REACH) -> bool:
    """Whether its values are given out or ranked, perhaps times another probability or a constant."""
    if any(y.is_a("CastOut", Trait.SEARCH) for y in x.readers):
        return True
    scaled = [y for y in x.readers if y.op == "Mul" and all(map(_is_factor, y.inputs))]
    passing = [y for y in x.readers if y.is_float and y.is_a(*_SCORE_OPS)]
    return reach > 0 and any(_is_score(y, reach - 1) for y in (*passing, *scaled))


def _is_factor(x: Tensor) -> bool:
    return x.before(Trait.RESHUFFLE).is_a("Constant", "Sigmoid", "FineSigmoid", "Softmax")


def _divides(x: Tensor, reach: int = _REACH) -> bool:
    """Whether something is divided by its values or by their sum, which makes small ones large."""
    if any(y.op == "Div" and y.inputs[1] is x for y in x.readers):
        return True
    passing = [y for y in x.readers if y.is_a(*_WEIGHT_OPS) or (y.op == "Add" and _adds_weights(y))]
    gates = x.inputs[:1] if x.op == "Sigmoid" else ()  # x * Sigmoid(x) is an activation
    return reach > 0 and any(_divides(y, reach - 1) for y in passing if not set(gates) & set(y.inputs))


def _adds_weights(y: Tensor) -> bool:
    epsilon = y.inputs[1].scalar
    return all(map(_is_factor, y.inputs)) if epsilon is None else abs(epsilon) < 1e-2


def _is_rare(logits: Tensor, reach: int = _REACH) -> bool:
    """Whether a bias makes some of the logits low, as detectors' do for their classes."""
    if logits.is_a(Trait.PRODUCT, "Add") and logits.inputs[-1].is_constant and logits.op != "MatMul":
        return bool(np.median(logits.inputs[-1].value) < RARE)
    sources = [x for x in logits.inputs if x.is_float] if reach and logits.is_a(Kind.MOVEMENT, Trait.AVERAGES) else []
    return any(_is_rare(x, reach - 1) for x in sources)
