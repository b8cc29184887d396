"""Quantizing one conversion: checking its options, calibrating, and measuring what came of it."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from qnnconv import pipeline
from qnnconv.accuracy.snr import output_snr_db
from qnnconv.accuracy.verify import MADE_UP, run_both, trial_inputs
from qnnconv.arrays import Port
from qnnconv.chips import find_soc
from qnnconv.errors import Origin, QnnconvError, UsageError
from qnnconv.frontend.reader import Model
from qnnconv.frontend.translate import output_names, translate
from qnnconv.graph import Graph, Tensor
from qnnconv.options import Options
from qnnconv.quantize import aimet
from qnnconv.quantize.balancing import balance
from qnnconv.quantize.calibration import Calibration, Sample
from qnnconv.quantize.mixing import Mix, groups_of
from qnnconv.quantize.placement import PRECISIONS, Precision, assign
from qnnconv.quantize.ranges import Statistics, observe
from qnnconv.quantize.saving import fused_away, save_encodings
from qnnconv.quantize.simulation import Simulation

RUINED_DB = 6.0  # the noise is then half as large as the signal
METHODS = ("minmax", "percentile", "mse")
MOST_HELD_OUT = 4
BALANCED_NOISE = 0.5  # balancing fits the samples that judge it, so it has to win clearly


class _Learnt(NamedTuple):
    """What calibration found. Statistics go by place in the graph's order, so they fit the graph when it is remade."""

    before_balancing: dict[int, Statistics] | None  # None if the graph is not balanced
    statistics: dict[int, Statistics]
    method: str


class Quantizer:
    def __init__(self, model: Model, options: Options) -> None:
        _check(options)
        self.original, self.options = model, options
        self.model = model if options.encodings is None else aimet.with_encodings(model, options.encodings)
        self.precision: str = "w8a16" if options.precision == "auto" else options.precision
        self.mix: Mix | None = None  # overrides `precision`
        # An encodings file can say nothing of balanced weights or corrected biases.
        self.may_change_weights = options.save_encodings is None
        self._samples: Sequence[Sample] = ()
        self._chosen: tuple[dict[Origin | None, Precision], str] = {}, "minmax"  # by node, and the method
        self._learnt: dict[int | None, _Learnt] = {}  # by the narrowest activations

    def quantize(self, graph: Graph) -> None:
        """For an optimised graph."""
        self.open_samples(graph)
        precision, integer_only = PRECISIONS[self.precision], not find_soc(self.options.soc).fp16
        seen, method = self.calibrate(graph, precision) if precision.activations else ({}, "minmax")
        groups, mix = groups_of(graph), self.mix

        def precision_of(y: Tensor) -> Precision:
            return PRECISIONS[mix[groups[y]]] if mix else precision

        self._chosen = {y.origin: precision_of(y) for y in graph.order() if y.inputs}, method
        assign(graph, seen, precision_of, method, self.may_change_weights, snap_outputs=integer_only and bool(seen))

    def open_samples(self, graph: Graph) -> None:
        if self.options.calibration is not None and not self._samples:
            ports = [Port(str(x.name), x.shape, x.dtype) for x in graph.inputs]
            self._samples = Calibration(self.options.calibration, ports)

    def calibrate(self, graph: Graph, precision: Precision) -> tuple[dict[Tensor, Statistics], str]:
        """Balances the graph if that helps. Gives its tensors' statistics, and the best way to choose ranges."""
        if precision.activations not in self._learnt:
            self.options.progress("Calibrating")
            self._learnt[precision.activations] = self._learn(graph, precision)
        learnt = self._learnt[precision.activations]
        if learnt.before_balancing is not None:
            balance(graph, _by_tensor(graph, learnt.before_balancing))
        return _by_tensor(graph, learnt.statistics), learnt.method

    def simulation(self, graph: Graph, seen: dict[Tensor, Statistics]) -> Simulation:
        return Simulation(
            graph, seen, [self._samples[at] for at in self._calibrating()[:: max(len(self._samples) // 8, 1)]]
        )

    def measure(self, binary: Path) -> dict[str, float]:
        """Each output's SNR on the emulator, over samples that calibration did not see."""
        names = output_names(self.original, self.options)
        runs = [run_both(self.original, binary, self.options, feeds, names) for feeds in self._held_out()]
        expected, got = (zip(*(run[side].values() for run in runs)) for side in (0, 1))
        return {name: output_snr_db(np.stack(want), np.stack(have)) for name, want, have in zip(names, expected, got)}

    def confirm(self, binary: Path, notes: list[str]) -> dict[str, float]:
        """Raises if an output is ruined, or below --min-snr."""
        self.options.progress("Verifying")
        ratios, least = self.measure(binary), RUINED_DB if self.options.min_snr is None else self.options.min_snr
        made_up = self.options.inputs is None and not self._samples
        if low := ", ".join(f"{name!r} {ratio} dB" for name, ratio in ratios.items() if ratio < least):
            verdict = "ruins the outputs" if self.options.min_snr is None else f"leaves less than {least:g} dB"
            cure = (
                "These inputs were made up: give real ones with --inputs"
                if made_up
                else "Try w8a16, or --precision auto"
            )
            raise QnnconvError(f"quantizing {verdict}: {low}. {cure}. `qnnconv compare` finds where accuracy is lost")
        if made_up:
            notes.append(MADE_UP)
        elif self.options.inputs is None and len(self._samples) == 1:
            notes.append("the SNR was measured on the one calibration sample, so it flatters")
        if self.options.save_encodings is not None:
            self.save(Path(self.options.save_encodings))
        return ratios

    def save(self, path: Path) -> None:
        """Rewrites leave few of the model's tensors, so a graph without any is quantized in the same way."""
        (chosen, method), graph = self._chosen, translate(self.model, self.options)
        precisions, last = dict[Origin | None, Precision](), next(iter(chosen.values()))
        for y in (y for y in graph.order() if y.inputs):
            last = precisions[y.origin] = chosen.get(y.origin, last)  # a node that was folded away goes with its layer
        seen = self._observed(graph) if any(each.activations for each in precisions.values()) else {}
        unseen = fused_away(graph, pipeline.simplified(self.model, self.options))
        snap_outputs = bool(seen) and not find_soc(self.options.soc).fp16
        assign(graph, seen, lambda y: precisions[y.origin]._replace(weights=None), method, snap_outputs=snap_outputs)
        save_encodings(graph, self.original, precisions, unseen, path)

    def _calibrating(self) -> range:
        spared = 0 if self.options.inputs is not None else min(-(-(len(self._samples) - 1) // 8), MOST_HELD_OUT)
        return range(len(self._samples) - spared)

    def _held_out(self) -> Iterator[Sample]:
        if self.options.inputs is not None or not self._samples:
            yield trial_inputs(self.original, self.options)
        else:
            yield from (self._samples[at] for at in range(len(self._calibrating()), len(self._samples)) or [0])

    def _observed(self, graph: Graph) -> dict[Tensor, Statistics]:
        try:
            return observe(graph, (self._samples[at] for at in self._calibrating()))
        except IndexError as error:
            raise QnnconvError(f"the model cannot run on the calibration data: {error}") from None

    def _learn(self, graph: Graph, precision: Precision) -> _Learnt:
        given = self.options.calibration_method
        methods = METHODS if given == "auto" and precision.activations == 8 else [given.replace("auto", "minmax")]

        def best(trial: Graph, seen: dict[Tensor, Statistics], choices: Sequence[str]) -> tuple[float, str]:
            simulation = self.simulation(trial, seen)
            return min((simulation.noise(lambda _: precision, method, True), method) for method in choices)

        seen = self._observed(graph)
        plain, (balanced, _) = _by_place(graph, seen), graph.copy()
        can_balance = self.may_change_weights and balance(balanced, _by_tensor(balanced, plain))
        noise, method = best(graph, seen, methods) if can_balance or len(methods) > 1 else (0, methods[0])
        if can_balance and best(balanced, evened := self._observed(balanced), [method])[0] < noise * BALANCED_NOISE:
            return _Learnt(plain, _by_place(balanced, evened), method)
        return _Learnt(None, plain, method)


def _by_place(graph: Graph, seen: dict[Tensor, Statistics]) -> dict[int, Statistics]:
    return {at: seen[x] for at, x in enumerate(_computed(graph)) if x in seen}


def _by_tensor(graph: Graph, statistics: dict[int, Statistics]) -> dict[Tensor, Statistics]:
    return {x: statistics[at] for at, x in enumerate(_computed(graph)) if at in statistics}


def _computed(graph: Graph) -> list[Tensor]:
    return [x for x in graph.order() if not x.is_constant]


def _check(options: Options) -> None:
    needs_data = options.precision == "auto" or PRECISIONS[options.precision].activations
    if needs_data and options.calibration is None:
        raise UsageError(
            f"--precision {options.precision} needs real inputs to find its ranges. Give them with --calibration"
        )
    if options.precision == "auto" and options.min_snr is None:
        raise UsageError("--precision auto needs an accuracy to reach. Give it with --min-snr, such as 20")
    if options.encodings is not None and options.save_encodings is not None:
        raise UsageError("--save-encodings writes what calibration found, so it does not go with --encodings")
    if options.precision == "fp16" and options.encodings is None:
        raise UsageError("--calibration and --save-encodings need a --precision to quantize to")
