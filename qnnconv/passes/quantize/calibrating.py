"""Calibration: running the samples, and choosing by simulation how to set ranges and whether to balance channels."""

from collections import Counter
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from qnnconv.graph import Graph, Tensor
from qnnconv.passes.plan import Plan
from qnnconv.passes.quantize.balancing import balance
from qnnconv.passes.quantize.simulation import Simulation
from qnnconv.passes.quantize.statistics import Seen, Statistics, observe
from qnnconv.samples.samples import Samples

METHODS = ("minmax", "percentile", "mse")
BALANCED_NOISE = 0.5  # balancing is judged on the samples that it was fitted to, so it has to halve the noise


class _Learnt(NamedTuple):
    """What calibration found, keyed by origin so that it fits the graph when a search builds it again."""

    before_balancing: dict[Hashable, Statistics] | None  # None if the graph is not balanced
    statistics: dict[Hashable, Statistics]
    method: str


def calibrate(graph: Graph, plan: Plan, samples: Samples) -> tuple[Seen, str]:
    """Each tensor's statistics, and the best way to choose ranges. Balances the graph if that helps."""
    if not (bits := plan.precision_of(graph).activations):
        return {}, "minmax"
    question = (bits, plan.keeps_weights, plan.calibration_method, frozenset(_origin_keys(graph).values()))
    if question not in samples.learnt:
        samples.learnt[question] = _learn(graph, plan, samples)
    learnt: _Learnt = samples.learnt[question]
    if learnt.before_balancing is not None:
        balance(graph, _by_tensor(graph, learnt.before_balancing))
    return _by_tensor(graph, learnt.statistics), learnt.method


def _learn(graph: Graph, plan: Plan, samples: Samples) -> _Learnt:
    precision = plan.precision_of(graph)
    given = plan.calibration_method
    methods = METHODS if given == "auto" and precision.activations == 8 else [given.replace("auto", "minmax")]

    def best(trial: Graph, seen: Seen, choices: Sequence[str]) -> tuple[float, str]:
        simulation = Simulation(trial, seen, samples)
        return min((simulation.noise(lambda _: precision, method), method) for method in choices)

    seen = observe(graph, samples)
    plain = _by_origin(graph, seen)
    balanced, _ = graph.copy()
    can_balance = not plan.keeps_weights and balance(balanced, _by_tensor(balanced, plain))
    noise, method = best(graph, seen, methods) if can_balance or len(methods) > 1 else (0, methods[0])
    if can_balance:
        evened = observe(balanced, samples)
        if best(balanced, evened, [method])[0] < noise * BALANCED_NOISE:
            return _Learnt(plain, _by_origin(balanced, evened), method)
    return _Learnt(None, plain, method)


def _origin_keys(graph: Graph) -> dict[Tensor, Hashable]:
    """One ONNX node may become several ops of one kind and shape, which are then numbered."""
    keys: dict[Tensor, Hashable] = {}
    counts = Counter[Hashable]()
    for x in graph.order():
        if not x.is_constant:
            kind = (x.origin, x.op, x.shape)
            keys[x] = (kind, counts[kind])
            counts[kind] += 1
    return keys


def _by_origin(graph: Graph, seen: Seen) -> dict[Hashable, Statistics]:
    return {key: seen[x] for x, key in _origin_keys(graph).items() if x in seen}


def _by_tensor(graph: Graph, statistics: dict[Hashable, Statistics]) -> Seen:
    return {x: statistics[key] for x, key in _origin_keys(graph).items() if key in statistics}
